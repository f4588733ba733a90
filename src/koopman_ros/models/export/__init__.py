"""Conversion of a model for other tools: ONNX, MATLAB and NumPy files, and python-control systems.

`Model.export` and `Model.state_space` call into this package, which therefore reads only `ModelParts`.
"""

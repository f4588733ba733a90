"""Least-squares models: the linear baseline, and the initialization of every other model kind.

`arx_search` fits ARX models, and `arx` realizes them in state-space form. Nothing here imports torch.
"""

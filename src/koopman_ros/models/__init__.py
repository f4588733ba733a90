"""Trained models, in NumPy and Numba. Nothing here imports torch.

`model` is the entry point. A `Model` combines a `Normalizer` with one implementation of `Dynamics`
(`lifted_dynamics`, `state_space_dynamics`, or a registered one), and with the results of calibration:
`prediction_intervals`, `novelty` and `spectrum`. `model_file` stores it, `kernels` compiles its forecast,
and `export` converts it for other tools.
"""

"""Numba kernels for low-latency forecasts, each tested against its NumPy definition.

`forecast` is the entry point. `packing` lays a model out for it, `mlp` evaluates its networks, and `simd`
holds the dense layer. Importing any of them imports Numba, so other modules do so only on first use.

Functions in the inner loop that allocate nothing are compiled with `_nrt=False`. That omits the atomic
reference counting of their array arguments, which costs a small model a tenth or more of its forecast.
"""

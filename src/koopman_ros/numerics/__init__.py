"""Numerical building blocks: the Riccati equation, Runge-Kutta, PCA, the thread pool and the Numba cache."""

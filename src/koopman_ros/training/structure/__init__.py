"""The structure that robots have, as a change of coordinates: angles, poses, and the user's observables.

`angles` and `poses` find the structure with the tests in `regression`, `observables` expands dictionaries,
`expressions` writes the change of coordinates, and `feature_space` applies it to a training problem.
"""

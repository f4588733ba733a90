"""What is fitted after the dynamics: prediction intervals, the novelty detector and the spectrum.

It works for any `Dynamics`, and needs no torch.
"""

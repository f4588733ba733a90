"""Detection of sentinels, spikes, frozen sensors and logs in other units.

`pipeline` runs the detectors, which have one module each, and `repair` removes or imputes what they find.
"""

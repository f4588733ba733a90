"""Checks the logs, and a controller's closed loop, before the controller is saved.

`plant_models` fits the models that stand for the plant, `identifiability` checks the logs, and `closed_loop`
runs the trials.
"""

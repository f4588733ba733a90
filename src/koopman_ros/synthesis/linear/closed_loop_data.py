"""Collects closed-loop episodes from a simulated plant, to fit the model where the controller operates."""

from contextlib import closing

import numpy as np
from scipy.signal import lfilter

from koopman_ros.control.closed_loop import ControllerDriver
from koopman_ros.control.lqr import LqrController
from koopman_ros.plants.base import Scenario
from koopman_ros.synthesis.linear.trajectory import Trajectory

DITHER_AUTOCORRELATION = 0.7  # at a lag of one sample


def simulate_closed_loop_episode(
    controller: LqrController,
    scenario: Scenario,
    reference: np.ndarray,
    dither_std: float,
    rng: np.random.Generator,
) -> Trajectory:
    """Run `controller` on a scenario until it ends or the plant reports a fault, and close the plant.

    Args:
        controller: It is reset first.
        scenario: Provides the plant and the number of steps.
        reference: The constant reference, (references,).
        dither_std: The standard deviation of the noise that is added to the commands. Without it the commands
            are a function of the state, and their effect is not identifiable.
        rng: Generates the dither.
    """
    rows = []
    with closing(scenario.plant) as plant:
        driver = ControllerDriver(controller, plant)
        if len(reference):
            controller.track(reference[None])
        white_noise = rng.standard_normal((scenario.steps, len(controller.input_names)))
        filter_gain = np.sqrt(1 - DITHER_AUTOCORRELATION**2)
        dithers = dither_std * lfilter([filter_gain], [1, -DITHER_AUTOCORRELATION], white_noise, axis=0)
        for dither in dithers:
            setpoint = driver.advance()
            setpoint[driver.actuator_indices] = (controller.last_command + dither).clip(*controller.limits)
            controller.last_command[:] = plant.step(setpoint)[driver.actuator_indices]
            rows.append(np.concatenate([driver.measurement, controller.last_command]))
            if plant.fault:
                break
    phases = controller.lift.initial_phase + np.arange(len(rows), dtype=float)
    return Trajectory(np.array(rows), phases, reference, plant.fault is not None)

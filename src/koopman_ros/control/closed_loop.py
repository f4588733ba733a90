"""Runs a controller in closed loop with a simulated plant."""

import numpy as np

from koopman_ros.control.base import Controller
from koopman_ros.errors import KoopmanError
from koopman_ros.plants.base import Driver, Plant, match_controller_channels


class ControllerDriver(Driver):
    """A `Driver` that computes each setpoint from the plant's measurement. Creating it resets `controller`.

    Attributes:
        sensor_indices: The index of each of the controller's sensors among the plant's channels.
        actuator_indices: The index of each of the controller's inputs among the plant's actuators.
        measurement: The last measurement that the controller received, (sensors,).
    """

    def __init__(self, controller: Controller, plant: Plant) -> None:
        indices = match_controller_channels(controller, plant.dt, plant.channels, plant.command_channels)
        self.controller = controller
        self.plant = plant
        self.sensor_indices = indices.sensors
        self.actuator_indices = indices.inputs
        self.measurement = np.empty(0)
        self._idle_setpoint = plant.get_idle_setpoint()
        controller.reset()

    def advance(self) -> np.ndarray:
        """Return the setpoint (actuators,). Actuators that the controller does not command are idle."""
        self.measurement = self.plant.measure()[self.sensor_indices]
        setpoint = self._idle_setpoint.copy()
        setpoint[self.actuator_indices] = self.controller.command(self.measurement)
        return setpoint

    def plan(self, steps: int) -> np.ndarray:
        """Raise a `KoopmanError`, since future setpoints depend on future measurements."""
        raise KoopmanError("a closed-loop driver has no open-loop plan; read `controller.plan` instead")

"""The building's physics, compared with closed-form results, an energy balance and SciPy."""

import numpy as np
import pytest
from numba import njit
from scipy.integrate import simpson, solve_ivp

from koopman_ros.errors import KoopmanError
from koopman_ros.plants import load_config
from koopman_ros.plants.structure import (
    Building,
    GroundMotion,
    compute_figures_of_merit,
    create_scenario,
    create_simulator,
    simulate,
    step_simulator,
    synthetic_motion,
)
from koopman_ros.plants.structure.lqr import BaselineLqr, build_cost_output_matrix, compute_discrete_system
from koopman_ros.plants.structure.model import (
    compute_continuous_system,
    compute_damper_tuning,
    compute_damping_matrix,
    compute_normal_modes,
)

ZERO_MOTION = GroundMotion(0.01, np.zeros(2))
VOLTAGES = np.random.default_rng(0).normal(0, 4, 200).clip(-10, 10)


class RoofVelocityFeedback:
    """A controller that records its measurements."""

    def reset(self):
        self.measurements = []

    def command(self, measurement):
        self.measurements.append(measurement.copy())
        return 80 * measurement[6:7]


def create_config(**overrides):
    return load_config("structure", overrides)


def create_earthquake(seed=1, duration=10.0):
    return synthetic_motion(create_config().motions, seed, duration).scale_to_peak(0.5)


@pytest.mark.parametrize("storey_count", [1, 3, 8])
def test_natural_frequencies_and_damping_ratios_match_the_closed_form(storey_count):
    config = create_config(storeys=storey_count, device="bare")
    angles = (2 * np.arange(storey_count) + 1) * np.pi / (4 * storey_count + 2)
    expected = 2 * np.sqrt(2.25e5 / 200) * np.sin(angles)
    poles = np.linalg.eigvals(compute_continuous_system(config).A)
    poles = np.array(sorted(poles[poles.imag > 1e-6], key=abs))
    np.testing.assert_allclose([compute_normal_modes(config).frequencies, abs(poles)], [expected, expected])
    np.testing.assert_allclose(-poles.real / abs(poles), [0.006, 0.007, *[0.003] * 6][:storey_count])


def test_default_frequencies_and_damper_tuning():
    frequencies = compute_normal_modes(create_config()).frequencies / (2 * np.pi)
    np.testing.assert_allclose(frequencies, [2.3757, 6.6567, 9.6191], atol=5e-5)
    np.testing.assert_allclose(compute_damper_tuning(create_config()), [3646, 67.7], rtol=1e-3)
    assert compute_damper_tuning(create_config(damper={"stiffness": 1000, "damping": 0})) == (1000, 0)


@pytest.mark.parametrize(("delay", "power"), [(0.0005, 2), (0.0, 1.5), (0.0113, 3)])
def test_trajectory_matches_scipy(delay, power):
    masses = np.array([250, 200.0])
    stiffnesses = np.array([3e5, 2e5])
    config = create_config(
        storeys=2,
        mass=list(masses),
        stiffness=list(stiffnesses),
        stiffness_factor=0.8,
        hysteresis={"power": power, "mu": 0.7, "sigma": 0.3, "alpha": 0.4},
        actuator={"delay": delay},
        integration_step=5e-5,
    )
    damping_matrix = compute_damping_matrix(config)
    damper = compute_damper_tuning(config)

    def compute_derivative(time, state, voltage):
        """Evaluate the equations in the docstring of `structure.kernel`, with its symbols."""
        x, s, v, s_rate, f, q, y = np.split(state, [2, 3, 5, 6, 7, 8])
        a_g = 5 + 20 * time
        d = np.diff(x, prepend=0)
        d_rate = np.diff(v, prepend=0)
        r = 0.8 * stiffnesses * (0.4 * d + 0.6 * 0.005 * y)
        damper_force = f - damper.stiffness * s - damper.damping * s_rate
        acceleration = (np.r_[r[1], -damper_force] - r - damping_matrix @ v) / masses - a_g
        s_acceleration = damper_force / 18 - acceleration[1] - a_g
        f_rate = (q - 1e-4 * s_rate - 1e-6 * f) * 2 * 7e8
        q_rate = (1e-4 * voltage - q) / 0.005
        y_rate = d_rate - 0.7 * abs(d_rate) * abs(y) ** (power - 1) * y - 0.3 * d_rate * abs(y) ** power
        return np.r_[v, s_rate, acceleration, s_acceleration, f_rate, q_rate, y_rate / 0.005]

    def integrate_interval(interval, state, voltage, method):
        solution = solve_ivp(
            compute_derivative, interval, state, method, args=(voltage,), rtol=1e-10, atol=1e-14
        )
        return solution.y[:, -1]

    states = simulate(config, GroundMotion(1.0, np.array([5.0, 25.0])), VOLTAGES, 0.305).states
    expected = np.zeros(10)
    if delay:
        expected = integrate_interval((0, delay), expected, 0, "RK45")
    for k, voltage in enumerate(VOLTAGES[:60]):
        start = delay + k * 0.005
        if start < 0.3:
            expected = integrate_interval((start, min(start + 0.005, 0.3)), expected, voltage, "DOP853")
    np.testing.assert_allclose(states[-1], expected, rtol=1e-5)


@pytest.mark.parametrize("device", ["bare", "tmd", "active"])
def test_energy_is_conserved(device):
    config = create_config(device=device, dt=0.0005)
    motion = create_earthquake(duration=5)
    response = simulate(config, motion, np.repeat(VOLTAGES, 50))
    time = response.time
    damper = compute_damper_tuning(config)
    damper_mass = 18 * (device != "bare")
    stroke = response.states[:, 3]
    velocities = response.states[:, 4:7]
    stroke_velocity = response.states[:, 7]
    ram_force = response.states[:, 8]
    damper_velocity = velocities[:, 2] + stroke_velocity
    ground_acceleration = np.interp(
        time, np.arange(len(motion.acceleration)) * motion.dt, motion.acceleration
    )

    momentum = 200 * velocities.sum(axis=1) + damper_mass * damper_velocity
    input_energy = simpson(ram_force * stroke_velocity - ground_acceleration * momentum, x=time)
    floor_damping_power = (velocities @ compute_damping_matrix(config) * velocities).sum(axis=1)
    viscous_loss = simpson(floor_damping_power + damper.damping * stroke_velocity**2, x=time)
    storey_work = simpson((response.storey_forces * np.diff(velocities, prepend=0)).sum(axis=1), x=time)
    kinetic_energy = (200 * velocities[-1] @ velocities[-1] + damper_mass * damper_velocity[-1] ** 2) / 2
    spring_energy = damper.stiffness * stroke[-1] ** 2 / 2
    assert kinetic_energy + spring_energy + viscous_loss + storey_work == pytest.approx(
        input_energy, rel=1e-4
    )
    assert storey_work > 0.3 * input_energy  # the storeys yielded


def test_integrator_converges_at_fourth_order():
    def simulate_states(integration_step):
        config = create_config(linear=True, integration_step=integration_step, actuator={"delay": 0.0025})
        return simulate(config, create_earthquake(), VOLTAGES, 0.1).states

    reference = simulate_states(2e-6)
    errors = [np.abs(simulate_states(0.0025 / step_count) - reference).max() for step_count in (16, 32, 64)]
    np.testing.assert_allclose(np.log2(np.divide(errors[:-1], errors[1:])), 4, atol=0.2)


def test_figures_of_merit_match_the_trajectory():
    config = create_config(dt=0.0005)
    response = simulate(config, create_earthquake(), np.repeat(VOLTAGES, 50), 30)  # at rest by the end
    roof_displacement = response.states[:, 2]
    roof_acceleration = np.gradient(response.states[:, 6], config.dt) + response.measurements[:, -1]
    cost_outputs = response.measurements @ build_cost_output_matrix(config).T
    expected = {
        "peak_roof_displacement": abs(roof_displacement).max(),
        "rms_roof_displacement": np.sqrt(np.mean(roof_displacement**2)),
        "peak_drift": abs(response.drifts).max(),
        "peak_roof_acceleration": abs(roof_acceleration).max(),
        "peak_stroke": abs(response.states[:, 3]).max(),
        "peak_force": abs(response.states[:, 8]).max(),
        "peak_voltage": abs(VOLTAGES).max(),
        "cost": config.dt * ((cost_outputs**2).sum() + ((response.commands / 10) ** 2).sum()),
    }
    assert response.figures == pytest.approx(expected, rel=2e-4)


def test_commands_saturate_and_nan_is_treated_as_zero():
    plant = Building(create_config(), ZERO_MOTION)
    assert [plant.step([voltage])[0] for voltage in (3, 50, -np.inf, np.nan)] == [3, 10, -10, 0]
    assert simulate(create_config(device="tmd"), create_earthquake(), VOLTAGES).figures["peak_force"] == 0


@pytest.mark.parametrize("delay", [0, 0.0005, 0.01, 0.0123])
def test_lqr_is_optimal_for_the_exact_discretization(delay):
    config = create_config(linear=True, actuator={"delay": delay})
    A, B = compute_discrete_system(config)
    C = build_cost_output_matrix(config)
    lqr = BaselineLqr(config)
    simulated_states = simulate(config, ZERO_MOTION, VOLTAGES, 1.0).states
    initial_state = np.zeros(len(A))
    for simulated_state, voltage in zip(simulated_states, VOLTAGES, strict=True):
        np.testing.assert_allclose(simulated_state[:4], initial_state[:4], atol=1e-7)
        initial_state = A @ initial_state + B * voltage

    def compute_cost(gain):
        state = initial_state
        cost = 0.0
        for _ in range(2000):
            voltage = -gain @ state
            state = A @ state + B * voltage
            cost += np.sum((C @ state[:10]) ** 2) + (voltage / 10) ** 2
        return cost

    perturbations = np.random.default_rng(0).normal(0, 0.02, (2, len(A)))
    perturbed_gains = lqr.gain * (1 + np.vstack([perturbations, -perturbations]))
    assert compute_cost(lqr.gain) < min(map(compute_cost, perturbed_gains))

    # The command computed from the measurements equals the full-state feedback.
    response = simulate(config, create_earthquake(), lqr)
    row = 900
    delayed_command_count = len(A) - 10
    full_state = np.r_[response.states[row, :10], response.commands[row - delayed_command_count : row]]
    assert response.commands[row] == pytest.approx(np.clip(-lqr.gain @ full_state, -10, 10), abs=1e-4)


def test_lqr_reduces_the_spectral_radius_of_a_tall_building():
    config = create_config(storeys=50)
    A, B = compute_discrete_system(config)
    closed_loop_radius = abs(np.linalg.eigvals(A - np.outer(B, BaselineLqr(config).gain))).max()
    assert closed_loop_radius < abs(np.linalg.eigvals(A)).max() < 1


def test_cost_decreases_from_bare_to_tmd_to_lqr():
    motion = create_earthquake()
    bare_cost = simulate(create_config(device="bare", linear=True), motion).figures["cost"]
    tmd_cost = simulate(create_config(device="tmd", linear=True), motion).figures["cost"]
    config = create_config(linear=True)
    assert simulate(config, motion, BaselineLqr(config)).figures["cost"] < tmd_cost < bare_cost


def test_custom_controller_receives_noisy_measurements_and_matches_the_stepped_plant():
    config = create_config(noise={"velocity": 0.01})
    controller = RoofVelocityFeedback()
    response = simulate(config, create_earthquake(), controller, seed=3)
    np.testing.assert_equal(controller.measurements, response.measurements)
    noise_std = (response.measurements[:, :9] - response.states[:, :9]).std(axis=0)
    np.testing.assert_allclose(noise_std, [0] * 4 + [0.01] * 4 + [0], rtol=0.1)

    plant = Building(config, create_earthquake(), np.random.default_rng(3))
    applied_voltages = [plant.step(controller.command(plant.measure()))[0] for _ in response.time]
    np.testing.assert_equal(applied_voltages, response.commands)
    assert max(applied_voltages) == 10


def test_compiled_control_loop_matches_simulate():
    @njit
    def run_control_loop(simulator, sample_count):
        for _ in range(sample_count):
            step_simulator(simulator, 80 * simulator.measurement[6])

    expected = simulate(create_config(), create_earthquake(), RoofVelocityFeedback())
    simulator = create_simulator(create_config(), create_earthquake())
    run_control_loop(simulator, len(expected.time))
    assert compute_figures_of_merit(simulator) == expected.figures


def test_scenario_applies_its_plan_and_repeats_the_ground_motion():
    scenario = create_scenario(create_config(sweep={"duration": 5, "voltage": [7, 9]}), 0, 1)
    plan = scenario.driver.plan(2 * scenario.steps)
    ground_accelerations = []
    for planned_voltage in plan:
        ground_accelerations.append(scenario.plant.measure()[-1])
        assert scenario.plant.step(scenario.driver.advance()) == planned_voltage
    assert abs(plan).max() == 10
    assert ground_accelerations[1:1000] == ground_accelerations[1001:]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"stiffness": 1e10}, "set 'integration_step' below"),
        ({"mass": [1, 2]}, "2 values for 3 storeys"),
        ({"actuator": {"delay": 2}}, "in seconds"),
        ({"hysteresis": {"yield_drift": 1e-7}}, "diverged"),
    ],
)
def test_invalid_settings_are_rejected(overrides, message):
    with pytest.raises(KoopmanError, match=message):
        simulate(create_config(**overrides), create_earthquake())

# The building. A file given with --config needs only the values that it changes.
storeys: 3
mass: 200.0                           # [kg] per floor, or a list from the lowest floor up
stiffness: 2.25e+5                    # [N/m] elastic stiffness per storey, or a list
stiffness_factor: 1.0                 # actual / nominal stiffness; damping, damper and LQR use the nominal
modal_damping: [0.006, 0.007, 0.003]  # ratios of the bare elastic modes; the last applies to higher modes
linear: false                         # true: no hysteresis
device: active                        # on the roof: bare, tmd or active
dt: 0.005                             # [s] sampling period; the command has a zero-order hold
integration_step: 0.0005              # [s] maximum Runge-Kutta step

hysteresis:                # Bouc-Wen
  alpha: 0.5               # ratio of post-yield to elastic stiffness
  yield_drift: 0.005       # [m]
  rho: 1.0
  mu: 0.5
  sigma: 0.5
  power: 2.0

damper:
  mass: 18.0               # [kg]
  stiffness: null          # [N/m]; null: Den Hartog's tuning to the first mode (3646 for this building)
  damping: null            # [N s/m]; null: Den Hartog's tuning (67.7)

actuator:
  valve_gain: 1.0e-4       # [m^3/(s V)]
  valve_lag: 0.005         # [s]
  ram_area: 1.0e-4         # [m^2]
  leakage: 1.0e-10         # [m^5/(N s)]
  volume: 1.0e-4           # [m^3]
  bulk_modulus: 7.0e+8     # [Pa]
  voltage_limit: 10.0      # [V]
  delay: 0.0005            # [s] from a command to the valve; need not be a multiple of dt

cost:                      # the scale of each quantity: J = dt * sum over samples of (quantity / scale)^2
  drift: 0.01              # [m]
  velocity: 0.5            # [m/s] of each floor
  stroke: 0.15             # [m]
  voltage: 10.0            # [V]

noise:                     # standard deviations of the sensor noise
  position: 0.0            # [m]
  velocity: 0.0            # [m/s]
  force: 0.0               # [N]
  acceleration: 0.0        # [m/s^2]

motions:                          # synthetic earthquakes; each [low, high] is sampled log-uniformly
  peak: [0.05, 0.7]               # [g]
  site_frequency: [1.0, 6.0]      # [Hz] from deep soft soil to rock
  site_damping: [0.25, 0.7]
  frequency_drift: [0.5, 1.0]     # ratio of the final to the initial frequencies
  low_cut: [0.1, 0.4]             # [Hz]
  high_cut: [8.0, 25.0]           # [Hz]
  strong_duration: [5.0, 25.0]    # [s] from 5 % to 95 % of the Arias intensity
  envelope_shape: [1.5, 5.0]      # shape of the gamma envelope: from an abrupt to a gradual onset
  time_steps: [0.005, 0.01, 0.02] # [s] one is sampled, because accelerographs differ
  pulses:                         # near-fault velocity pulses
    share: 0.3                    # probability that a motion has a pulse
    peak: [0.25, 0.9]             # [g] replaces the range above
    period: [0.7, 4.0]            # [s]
    cycles: [1.2, 3.0]
    velocity_ratio: [0.06, 0.2]   # [s] peak pulse velocity / peak acceleration of the noise

sweep:
  duration: 30.0           # [s] per episode
  voltage: [0.2, 7.0]      # [V] RMS of each burst of random commands, before saturation

# The mass-spring-damper chain. A file given with --config needs only the values that it changes.
masses: 25
mass: 1.0          # [kg] of each mass
# The force of a link is k1 d + k2 d^3 + b1 w + b2 w^3, with extension d [m] and relative velocity w [m/s].
k1: 0.5
k2: 1.0
b1: 1.0
b2: 0.1
disturbance: 0.0   # [N] constant, unmeasured force on the last mass
noise: 0.0         # [m, m/s] standard deviation of the measurement noise
dt: 0.1            # [s] sampling period; the input has a zero-order hold
substeps: 10       # Runge-Kutta steps per sample

sweep:
  duration: 100.0       # [s] per episode
  signals: [staircase]  # the episodes cycle through these: staircase, multisine, chirp
  amplitude: 1.0        # [N] standard deviation of the input
  heights: [1, 5]       # of the staircase steps, before standardization
  widths: [2, 6]        # [samples] of the staircase steps
  band: [0.01, 1.0]     # [Hz] of the multisine and the chirp

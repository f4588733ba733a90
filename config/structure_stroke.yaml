# MPC for the building, with a soft limit on the stroke:
#   koopman train-controller structure --config structure_stroke --out FILE
kind: mpc
limits:
  joint_states.position.stroke: 0.25  # [m] symmetric

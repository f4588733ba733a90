# A Unitree Go2, B2 or Go2-W recorded through unitree_ros2:
#
#   ros2 bag record /lowstate /lowcmd
#   koopman train BAG --config unitree_go2 --msg PATH/TO/unitree_go --out go2.safetensors
#
# --msg names the directory of the unitree_go message package. Bags recorded with Iron or later contain the
# definitions, and need no --msg. Neither message has a header, so both use the receive time.
data:
  states:
    - /lowstate.motor_state[0:12].q # the first 12 of the 20 elements are the leg motors
    - /lowstate.motor_state[0:12].dq
    - /lowstate.imu_state.gyroscope
    - /lowstate.imu_state.rpy[0:2] # roll and pitch; the dynamics are invariant to yaw
  # Write `inputs: none` if the robot walked on its built-in controller, or if nothing publishes a plan.
  # A command of 2.146e9 means "no position command". It is treated as missing, and a note counts such rows.
  inputs:
    - /lowcmd.motor_cmd[0:12].q
  dt: 0.01

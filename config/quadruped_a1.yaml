# Unitree's A1, from the URDF in pybullet_data.
robot:
  urdf: a1/a1.urdf
  feet: [FL_toe, FR_toe, RL_toe, RR_toe]

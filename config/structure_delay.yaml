# The building with a delay of two samples, for simulate, collect and train-controller.
actuator:
  delay: 0.01

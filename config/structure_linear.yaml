# The building with elastic storeys, for simulate, collect and train-controller.
linear: true

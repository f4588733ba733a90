# The hyperparameters of the MathWorks example "Reduced Order Modeling of a Nonlinear Dynamical System using
# Neural State-Space Model with Autoencoder". They are for comparison: the defaults are more accurate.
#   koopman train DATA --config chain_autoencoder --out model.safetensors
kind: neural
order: 10
history: 1
continuous: true
weighting: energy
least_squares_start: false
width: 128
depth: 2
activation: tanh
loss: squared
optimiser: adam
learning_rate: 0.0015
weight_decay: 0
window: 40
batch: 800
steps: 200  # the example's 100 epochs of two batches

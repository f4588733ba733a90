# For train-controller: the per-step learning rule of the KAIST work. After every sample, it takes one
# gradient step on the next sample's cost, using the emulator's sensitivity to the current command.
policy:
  window: 1
  lookahead: 0
  optimiser: descent
  learning_rate: 0.001
  updates: 30000
  runs: 8

"""Controller design from logged data.

`design.train_controller` is the entry point, and `designer.ControllerDesigner` is the interface of a kind.
`selection` designs LQR and MPC: it compares the `candidates` from `linear` and `nonlinear` by the trials in
`verification`. `neural` trains a policy. The other modules serve every kind.
"""

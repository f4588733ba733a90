"""The design of LQR and MPC: system identification, optionally refined with closed-loop data."""

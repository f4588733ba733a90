"""`koopman demo`: the package's own nodes, run stage by stage on one executor in each process."""

"""Training models from data sets.

`train` and `fine_tuning` are the entry points. The sub-packages, lowest first: `core` (splits, windows and
validation), `engine` (the trainer, its time budget, checkpoints and ranks), `linear` (the ARX baseline),
`networks` (what the gradient learners share), `residual`, `neural`, `koopman` and `calibration`.
"""

import os
import sys

# By default torch's threads spin-wait for milliseconds, and two that share a busy core then slow a step
# eightfold. OpenMP reads this variable only once, when torch is imported.
if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

"""The models that `peers.py` compares, with one module per library.

Each module has three functions:

- `import_dependencies()` runs before the budget starts.
- `train_model(kind, data, budget, seed, model_path)` trains for `budget` CPU seconds and saves the model.
- `load_forecast(kind, model_path)` returns `forecast(states, inputs, steps)`, which takes and returns NumPy
  arrays in data units, with or without a batch dimension.
"""

from typing import NamedTuple


class Entrant(NamedTuple):
    module_name: str
    kind: str


ENTRANTS = {
    "koopman_ros Koopman": Entrant("ours", "koopman"),
    "NeuroMANCER Koopman": Entrant("neuromancer", "koopman"),
    "koopman_ros neural": Entrant("ours", "neural"),
    "deepSI SUBNET": Entrant("deepsi", "neural"),
    "NeuroMANCER neural": Entrant("neuromancer", "neural"),
    "pykoop": Entrant("pykoop", "koopman"),
}

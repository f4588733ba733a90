"""koopman_ros with its default settings.

`stopwatch` is imported lazily, to keep it out of the measured start-up time of `load_forecast`.
"""

import koopman_ros as kr


def import_dependencies():
    from stopwatch import import_training_modules

    import_training_modules()


def train_model(kind, data, budget, seed, model_path):
    from stopwatch import use_cpu_clock

    with use_cpu_clock():  # `budget` is wall time by default, but CPU time for the peers
        kr.train(data, kind, budget=budget, seed=seed).save(model_path)


def load_forecast(kind, model_path):
    return kr.load(model_path).forecast

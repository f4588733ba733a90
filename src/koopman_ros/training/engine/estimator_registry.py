"""The registry of model kinds."""

from koopman_ros.registry import Registry

# Each entry is a subclass of `Estimator`. Settings are checked against this before any of them is imported.
ESTIMATORS: Registry[type] = Registry(
    "model kind",
    "koopman_ros.estimators",
    {
        "koopman": "koopman_ros.training.koopman.estimator:KoopmanEstimator",
        "bilinear": "koopman_ros.training.koopman.estimator:BilinearEstimator",
        "neural": "koopman_ros.training.neural.estimator:NeuralEstimator",
        "linear": "koopman_ros.training.linear.estimator:LinearEstimator",
    },
)

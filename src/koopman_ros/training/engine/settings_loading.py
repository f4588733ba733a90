"""Loading and checking the settings of a training run."""

from collections.abc import Mapping
from typing import Any

from koopman_ros.io.files import PathLike
from koopman_ros.io.settings import read_yaml
from koopman_ros.training.core.settings import TrainSettings
from koopman_ros.training.engine.estimator_registry import ESTIMATORS

type TrainConfig = PathLike | Mapping[str, object] | TrainSettings


def load_train_settings(config: TrainConfig | None, **overrides: Any) -> TrainSettings:
    """Merge `config`, without its `data` section, with the `overrides` that are not None.

    Raises:
        KoopmanError: If a setting is unknown or invalid, or `kind` is not registered.
    """
    if config is not None and not isinstance(config, TrainSettings):
        values = config if isinstance(config, Mapping) else read_yaml(config)
        config = {name: value for name, value in values.items() if name != "data"}
    settings = TrainSettings.load(
        config, {name: value for name, value in overrides.items() if value is not None}
    )
    ESTIMATORS.check_name(settings.kind)
    return settings

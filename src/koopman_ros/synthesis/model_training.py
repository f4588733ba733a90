"""Trains the plant model of a controller design."""

from threading import Event

from koopman_ros.data.dataset import Dataset
from koopman_ros.models.model import Model
from koopman_ros.training.engine.progress import ProgressCallback
from koopman_ros.training.train import train
from koopman_ros.type_aliases import JsonObject


def train_plant_model(data: Dataset, settings: JsonObject, progress: ProgressCallback | None = None) -> Model:
    """Call `train` with the config `settings`.

    Raises:
        KeyboardInterrupt: If training was interrupted. `train` would return a partly trained model, on which
            no controller may be based.
    """
    stop_event = Event()
    model = train(data, config=settings, progress=progress, stop=stop_event)
    if stop_event.is_set():
        raise KeyboardInterrupt
    return model

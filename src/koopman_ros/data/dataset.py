"""Fixed-rate episodes of states and inputs: the result of reading, and the input of training."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from koopman_ros.data.schema import ChannelSchema, HasSchema
from koopman_ros.errors import KoopmanError
from koopman_ros.type_aliases import JsonObject

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Episode:
    """A contiguous sequence of T rows. `inputs[k]` acts between `states[k]` and `states[k + 1]`.

    Attributes:
        time: The time of each row [s], (T,).
        states: (T, states).
        inputs: (T, inputs). It has zero columns if there are no inputs.
        info: Metadata, such as the source log, and the settings and seed of a simulation.
        imputed: True at and next to the values that screening replaced, (T,). None if there are none.
    """

    time: np.ndarray
    states: np.ndarray
    inputs: np.ndarray
    info: JsonObject = field(default_factory=dict)
    imputed: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: slice) -> "Episode":
        imputed = None if self.imputed is None else self.imputed[rows]
        return Episode(self.time[rows], self.states[rows], self.inputs[rows], self.info, imputed)


@dataclass(frozen=True)
class Dataset(HasSchema):
    """Episodes with the same channels and time step. Every value is finite.

    The fields of `schema`, such as `dt` and `state_names`, are also properties of the data set.

    Attributes:
        schema: The time step and the channels.
        episodes: The episodes, in reading order.
        notes: What reading and screening selected, dropped or repaired, one sentence each.
        needs_screening: Whether training and evaluation screen the episodes for sensor faults first.
        screening_notes: The subset of `notes` that screening added.
    """

    schema: ChannelSchema
    episodes: list[Episode]
    notes: list[str] = field(default_factory=list)
    needs_screening: bool = True
    screening_notes: list[str] = field(default_factory=list)

    @property
    def row_count(self) -> int:
        """The total number of rows in all episodes."""
        return sum(map(len, self.episodes))

    def __repr__(self) -> str:
        return (
            f"Dataset({len(self.episodes)} episodes, {self.row_count} rows, {len(self.state_names)} states, "
            f"{len(self.input_names)} inputs, dt={self.dt:g} s)"
        )

    def _repr_html_(self) -> str:
        from koopman_ros.report.notebook import render_dataset

        return render_dataset(self)

    def plot(self, channels: str | Sequence[str] | None = None, episode: int = 0) -> "Figure":
        """Plot one episode against time, and return the Matplotlib figure.

        Args:
            channels: Channel patterns. The default is the first six states and three inputs.
            episode: The index of the episode.
        """
        from koopman_ros.report.notebook import plot_dataset

        return plot_dataset(self, channels, episode)

    def replace_schema(self, **changes: Any) -> Self:
        """Return a data set with the same episodes, and with `changes` applied to the fields of `schema`."""
        return replace(self, schema=replace(self.schema, **changes))

    @classmethod
    def from_arrays(
        cls,
        states: ArrayLike,
        inputs: ArrayLike | None = None,
        dt: float = 0.01,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
        *,
        screen: bool = True,
    ) -> Self:
        """Create a data set from arrays that are sampled at a fixed rate.

        Args:
            states: An array of shape (T, n) or (episodes, T, n), or a list of (T, n) arrays. A
                one-dimensional array is a single channel.
            inputs: The inputs in the same form, or None. The last input of an episode has no effect on its
                states, so an episode may have T - 1 rows of inputs.
            dt: The time step [s].
            state_names: The default is x0, x1, ...
            input_names: The default is u0, u1, ...
            screen: If False, training and evaluation do not screen the values for sensor faults.

        Raises:
            KoopmanError: If the shapes are inconsistent, a name is repeated, or a value is not finite.
        """
        if not (isinstance(dt, int | float | np.number) and 0 < dt < np.inf):
            raise KoopmanError(f"dt is {dt!r}; give the time step in seconds, above zero")
        state_arrays = _to_episode_arrays(states, "states")
        if not state_arrays[0].shape[1]:
            raise KoopmanError("states has no channels; give at least one column")
        if inputs is None:
            input_arrays = [np.empty((len(array), 0)) for array in state_arrays]
        else:
            input_arrays = _to_episode_arrays(inputs, "inputs")
        if len(input_arrays) != len(state_arrays):
            raise KoopmanError(
                f"states has {len(state_arrays)} episodes but inputs has {len(input_arrays)}; they must match"
            )
        schema = ChannelSchema(
            float(dt),
            _resolve_names(state_names, state_arrays[0].shape[1], "state_names", "x"),
            _resolve_names(input_names, input_arrays[0].shape[1], "input_names", "u"),
        )
        for name, count in Counter(schema.state_names + schema.input_names).items():
            if count > 1:
                raise KoopmanError(f"{count} channels are named '{name}'; give each a unique name")
        episodes = [
            _create_episode(schema, index, state_arrays[index], input_arrays[index])
            for index in range(len(state_arrays))
        ]
        return cls(schema, episodes, needs_screening=screen)


def check_dataset(data: object) -> None:
    """Raise a `KoopmanError` unless `data` is a `Dataset`."""
    if not isinstance(data, Dataset):
        raise KoopmanError(
            f"data is a {type(data).__name__}; give a Dataset, from read or Dataset.from_arrays"
        )


def _create_episode(schema: ChannelSchema, index: int, states: np.ndarray, inputs: np.ndarray) -> Episode:
    if len(inputs) == len(states) - 1:
        inputs = np.vstack([inputs, inputs[-1:]])
    if len(inputs) != len(states):
        raise KoopmanError(
            f"episode {index} has {len(states)} rows of states but {len(inputs)} of inputs; they must match"
        )
    for values, names in ((states, schema.state_names), (inputs, schema.input_names)):
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            raise KoopmanError(
                f"'{names[column]}' is NaN or infinite in row {row} of episode {index}; "
                "split the episode at that row, or remove the channel"
            )
    return Episode(np.arange(len(states)) * schema.dt, states, inputs)


def _to_episode_arrays(values: ArrayLike, parameter_name: str) -> list[np.ndarray]:
    """Convert an argument of `Dataset.from_arrays` to one (T, n) float array per episode."""
    try:
        is_episode_list = isinstance(values, list | tuple) and len(values) > 0 and np.ndim(values[0]) == 2
        episodes: Any = values if is_episode_list or np.ndim(values) == 3 else [values]
        arrays = [np.asarray(episode).astype(float, casting="same_kind") for episode in episodes]
    except (TypeError, ValueError):
        raise KoopmanError(
            f"{parameter_name} must contain real numbers, as (T, n), (episodes, T, n) or a list of (T, n)"
        ) from None
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    if not arrays:
        raise KoopmanError(f"{parameter_name} contains no episodes; give at least one")
    for index, array in enumerate(arrays):
        if array.ndim != 2 or not len(array):
            raise KoopmanError(
                f"episode {index} of {parameter_name} has shape {array.shape}; expected (T, n) with T > 0"
            )
        if array.shape[1] != arrays[0].shape[1]:
            raise KoopmanError(
                f"episode {index} of {parameter_name} has {array.shape[1]} channels, "
                f"but the first has {arrays[0].shape[1]}; they must match"
            )
    return arrays


def _resolve_names(
    names: Sequence[str] | None, channel_count: int, parameter_name: str, default_prefix: str
) -> list[str]:
    if names is None:
        return [f"{default_prefix}{index}" for index in range(channel_count)]
    if len(names) != channel_count:
        raise KoopmanError(
            f"{parameter_name} has {len(names)} names for {channel_count} channels; they must match"
        )
    return [str(name) for name in names]

"""The checkpoint file, from which a killed training run resumes."""

import hashlib
import json
import logging
import math
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import cast

from koopman_ros import __version__
from koopman_ros.errors import KoopmanError
from koopman_ros.io.container import read_container, write_container
from koopman_ros.io.files import PathLike, check_output_path, remove_temporary_files
from koopman_ros.training.core.process_group import SINGLE_PROCESS, ProcessGroup
from koopman_ros.training.core.serialization import StateDict, deserialize_tree, serialize_tree
from koopman_ros.training.engine.journal import Journal
from koopman_ros.type_aliases import JsonObject

FORMAT_VERSION = 2
MIN_INTERVAL = 15.0  # [s] between checkpoints
MAX_TIME_FRACTION = 0.007  # of the run, that writing checkpoints may take

logger = logging.getLogger("koopman_ros")


class Checkpoint:
    """Stores the run's journal, and each rank's state in the current round. Only rank 0 accesses the file.

    Args:
        path: The file, or None to store nothing.

    Attributes:
        journal: The results that a resumed run replays.
        next_write_time: When the next checkpoint is due, as a `time.monotonic()` value.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self.path = Path(path).expanduser() if path else None
        self.journal = Journal(is_enabled=self.path is not None)
        self.next_write_time = math.inf
        self._process_group = SINGLE_PROCESS
        self._settings: JsonObject = {}
        self._data: object = None
        self._round_state: StateDict | None = None
        self._owns_file = False

    def open(self, process_group: ProcessGroup, settings: JsonObject, data: object) -> float:
        """Load the file if it exists, and return the training time [s] that it records.

        Args:
            process_group: The ranks of this run.
            settings: The settings that determine the result.
            data: All that the run trains from, as `serialize_tree` accepts it. Only its hash is stored.

        Raises:
            KoopmanError: If the file is corrupt, or belongs to other settings or data.
        """
        if not self.path:
            return 0.0
        self._process_group = process_group
        self._data = data
        self._settings = settings | {"ranks": process_group.size, "version": __version__}
        self.next_write_time = time.monotonic() + MIN_INTERVAL
        saved = process_group.compute_on_rank_zero(self._read_file)
        if not saved:
            return 0.0
        for name, value in self._settings.items():
            saved_value = saved["settings"].get(name)
            if saved_value != value:
                raise self._create_error(
                    f"belongs to a run with {name} {saved_value}, not {value}; repeat that run"
                )
        if saved["data_hashes"] != self._data_hashes:
            raise self._create_error("belongs to a run on other data; repeat that run")
        self.journal.entries = saved["journal"]
        self._round_state = saved["round_states"][process_group.rank]
        self._owns_file = True
        if not process_group.rank:
            logger.warning(f"Resuming from {self.path}, after {saved['elapsed_seconds']:.0f} s of training.")
        return saved["elapsed_seconds"]

    def pop_round_state(self) -> StateDict | None:
        """Return this rank's state in the interrupted round, once. Otherwise return None."""
        state = self._round_state
        self._round_state = None
        return state

    def write(self, get_round_state: Callable[[], StateDict], elapsed_seconds: float) -> None:
        """Write the file atomically, and schedule the next write. All ranks must call this."""
        assert self.path
        start_time = time.monotonic()
        contents = {
            "settings": self._settings,
            "data_hashes": self._data_hashes,
            "elapsed_seconds": elapsed_seconds,
            "journal": self.journal.entries,
            "round_states": self._process_group.gather_on_rank_zero(get_round_state()),
        }
        if not self._process_group.rank:
            description, arrays = serialize_tree(contents)
            try:
                write_container(self.path, "checkpoint", FORMAT_VERSION, description, arrays, self._owns_file)
                self._owns_file = True
            except KoopmanError as error:  # a full disk must not abort the run itself
                logger.warning(f"Training continues without a new checkpoint: {error}")
        write_seconds = time.monotonic() - start_time
        self.next_write_time = time.monotonic() + max(MIN_INTERVAL, write_seconds / MAX_TIME_FRACTION)

    def remove(self) -> None:
        """Delete the file, if this run wrote it or resumed from it."""
        if self.path and self._owns_file and not self._process_group.rank:
            self.path.unlink(missing_ok=True)

    @cached_property
    def _data_hashes(self) -> list[str]:
        description, arrays = serialize_tree(self._data)
        digest = hashlib.sha256(json.dumps(description).encode())
        for array in arrays.values():
            digest.update(array.data)
        return self._process_group.all_gather(digest.hexdigest())

    def _read_file(self) -> StateDict | None:
        assert self.path
        remove_temporary_files(self.path)
        if not check_output_path(self.path, overwrite=True).exists():
            return None
        try:
            return cast(StateDict, deserialize_tree(*read_container(self.path, "checkpoint", FORMAT_VERSION)))
        except (KoopmanError, KeyError):  # a KeyError means the layout of an earlier format
            raise self._create_error(
                "is damaged, or is not a checkpoint of this version; use another path"
            ) from None

    def _create_error(self, cause: str) -> KoopmanError:
        return KoopmanError(f"{self.path} {cause}, or remove it to restart")

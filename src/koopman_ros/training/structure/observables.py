"""The user's observables: expressions of the states, and polynomial and radial dictionaries."""

import math
import re
from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np
from scipy.cluster.vq import kmeans
from scipy.spatial.distance import pdist

from koopman_ros.errors import KoopmanError
from koopman_ros.models.expressions import Opcode, Program
from koopman_ros.models.normalizer import Normalizer
from koopman_ros.numerics.indexing import select_evenly_spaced

MAX_OBSERVABLE_COUNT = 1000
MAX_RADIAL_STATE_COUNT = 64
CLUSTERING_SAMPLE_COUNT = 2000
_DICTIONARY = re.compile(r"\s*(polynomial|radial)\(\s*(\d{1,9})\s*\)\s*")


def expand_observables(
    entries: Sequence[str], names: Sequence[str], states: np.ndarray, normalizer: Normalizer
) -> list[str]:
    """Return the distinct expressions, in terms of `x[i]`, that the setting `observables` stands for.

    Args:
        entries: Expressions of `names`, or "polynomial(DEGREE)" or "radial(COUNT)", which are dictionaries
            of the standardized states.
        names: Of the states.
        states: The training rows, (rows, states).
        normalizer: Says which states are constant.

    Raises:
        KoopmanError: If an entry is invalid, or is not finite on `states`, or there are too many.
    """
    varying_indices = np.flatnonzero(normalizer.scale > 0)
    samples = states[select_evenly_spaced(len(states), CLUSTERING_SAMPLE_COUNT)][:, varying_indices]
    mean = samples.mean(axis=0)
    std = normalizer.std[varying_indices]
    terms = [
        f"((x[{index}] - {center!r}) / {scale!r})"
        for index, center, scale in zip(varying_indices, mean.tolist(), std.tolist(), strict=True)
    ]
    expressions: list[str] = []
    for entry in entries:
        dictionary = _DICTIONARY.fullmatch(entry)
        if dictionary is None:
            expressions.append(_translate_expression(entry, names, states, normalizer))
        elif dictionary[1] == "polynomial":
            degree = int(dictionary[2])
            _check_count(
                math.comb(len(terms) + min(degree, MAX_OBSERVABLE_COUNT + 2), len(terms)) - len(terms) - 1
            )
            for power in range(2, degree + 1):
                expressions += map(" * ".join, combinations_with_replacement(terms, power))
        else:
            expressions += _create_radial_functions(int(dictionary[2]), terms, (samples - mean) / std)
        _check_count(len(expressions))
    return list(dict.fromkeys(expressions))


def _translate_expression(
    entry: str, names: Sequence[str], states: np.ndarray, normalizer: Normalizer
) -> str:
    program = Program.compile([entry], names)
    for index in program.list_columns(Opcode.CURRENT):
        if not normalizer.scale[index]:
            raise KoopmanError(
                f"the observable '{entry}' reads '{names[index]}', which is constant; remove it"
            )
    if not np.isfinite(program.evaluate_rows(states, states)).all():
        raise KoopmanError(f"the observable '{entry}' is not finite on every row of the data; change it")
    return program.to_text()[0]


def _create_radial_functions(count: int, terms: list[str], samples: np.ndarray) -> list[str]:
    """Return Gaussians at the k-means centers of `samples`, with the median distance of those as width."""
    _check_count(count)
    if not 2 <= count <= len(samples) or len(terms) > MAX_RADIAL_STATE_COUNT:
        raise KoopmanError(
            f"radial({count}) on {len(terms)} states is out of range; it takes 2 to {len(samples)} functions "
            f"of at most {MAX_RADIAL_STATE_COUNT} states"
        )
    centers = kmeans(samples, samples[select_evenly_spaced(len(samples), count)], thresh=1e-3)[0]
    gain = -1 / float(np.median(pdist(centers)) if len(centers) > 1 else 1) ** 2
    squared_distances = (
        " + ".join(f"({term} - {value!r}) ** 2" for term, value in zip(terms, center, strict=True))
        for center in centers.tolist()
    )
    return [f"exp({gain!r} * ({squared_distance}))" for squared_distance in squared_distances]


def _check_count(count: int) -> None:
    if count > MAX_OBSERVABLE_COUNT:
        raise KoopmanError(
            f"'observables' gives over {MAX_OBSERVABLE_COUNT} functions; lower a degree or a count"
        )

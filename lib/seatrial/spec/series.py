"""Metrics as they were read."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from seatrial.spec.sources import Source


@dataclass(frozen=True)
class Series:
    """One metric with one set of dimensions, in the order in which it was written."""

    metric: str
    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    dimensions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Reading:
    """All that one source yielded."""

    source: Source
    looked_in: str  # for a person: where, and what was passed over as stale
    series: list[Series] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)  # TensorBoard's text summaries
    problem: str | None = None  # a file that is there but damaged or malformed

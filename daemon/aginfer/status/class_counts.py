"""What is counted for each class.

These are plain numbers, and not prometheus_client's labelled metrics, which can be collected only all at once. With a
thousand classes that would stop the relay.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from math import inf
from typing import Literal, get_args

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

GATE_BUCKETS_S = (0.005, 0.05, 0.25, 1, 2.5, 5, 10, 20, 30, 45, 60, 90, 120, 180, 240, 300)
_BUCKETS_S = (*GATE_BUCKETS_S, 600, 1200, 2400, inf)
_BUCKET_NAMES = list(map(floatToGoString, _BUCKETS_S))

Waited = Literal["served", "unstreamed", "abandoned"]
Ended = Literal["served", "unserved", "deferred", "moved"]


@dataclass(slots=True)
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * len(_BUCKETS_S))
    sum_s: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_BUCKETS_S, seconds)] += 1
        self.sum_s += seconds


class Counts:
    """Prometheus sees no rate in a series' first sample, so each starts at zero."""

    def __init__(self) -> None:
        self.waits: dict[str, _Histogram] = {waited: _Histogram() for waited in get_args(Waited)}
        self.turns: dict[str, int] = dict.fromkeys(get_args(Ended), 0)
        self.admissions = {"on_time": 0, "late": 0}
        self.output_tokens = 0
        self.gpu_s = 0.0


class ClassCounts(Collector):
    def __init__(self) -> None:
        self.by_name: dict[str, Counts] = {}

    def of(self, name: str) -> Counts:
        return self.by_name.get(name) or self.by_name.setdefault(name, Counts())

    def collect(self) -> Iterator[Metric]:
        """A family comes in parts, one for each class."""
        classes = list(self.by_name.items())
        about = "From a request to its first token, to its whole reply if unstreamed, or to its client's leaving."
        for name, counts in classes:
            waits = HistogramMetricFamily("aginfer_first_token_seconds", about, labels=["class", "outcome"])
            for waited, histogram in counts.waits.items():
                buckets = list(zip(_BUCKET_NAMES, accumulate(histogram.counts), strict=True))
                waits.add_metric([name, waited], buckets, histogram.sum_s)
            yield waits
        for name, counts in classes:
            yield _counter("turns", "Finished turns.", name, "outcome", counts.turns)
        about = "Turns on time or late: by the first token, or by the gate if unstreamed."
        for name, counts in classes:
            yield _counter("admissions", about, name, "wait", counts.admissions)


def _counter(metric: str, about: str, class_name: str, label: str, values: dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"aginfer_class_{metric}", about, labels=["class", label])
    for key, value in values.items():
        family.add_metric([class_name, key], value)
    return family

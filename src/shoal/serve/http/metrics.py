"""What Prometheus is told. No label comes from a request."""

import math
import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from shoal.serve.exchange import Reply

_SECONDS = [*(step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)), math.inf]
_ROWS = [*(2**power for power in range(12)), math.inf]
_Labels = tuple[Any, ...]


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * len(bounds), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Metrics(Collector):
    """Plain tallies, since the library's own cost a request as much as a light model does.

    `queued` has each model's requests that are accepted and not yet answered.
    """

    def __init__(self, models: list[str], queued: Counter[str]) -> None:
        self._models, self._queued, self._lost_workers = models, queued, 0
        self._requests, self._tokens = Counter[_Labels](), Counter[_Labels]()
        self._seconds = defaultdict[_Labels, _Histogram](partial(_Histogram, _SECONDS))
        self._rows: dict[_Labels, _Histogram] = {(x,): _Histogram(_ROWS) for x in models}
        self._counting_rows = threading.Lock()
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def count_batch(self, model: str, rows: int) -> None:
        """Any thread may call this one."""
        with self._counting_rows:
            self._rows[model,].observe(rows)

    def count_lost_worker(self) -> None:
        self._lost_workers += 1

    def count_request(self, model: str, endpoint: str, reply: Reply, seconds: float) -> None:
        self._requests[model, endpoint, reply.status] += 1
        if reply.status < 400:
            self._seconds[model, endpoint].observe(seconds)
        if reply.prompt_tokens:
            self._tokens[model, "prompt"] += reply.prompt_tokens
        if reply.generated_tokens:
            self._tokens[model, "generated"] += reply.generated_tokens

    def reply(self) -> Reply:
        return Reply(generate_latest(self._registry), CONTENT_TYPE_PLAIN_0_0_4)

    def collect(self) -> Iterator[Metric]:
        about, outcome = ["model", "endpoint"], ["model", "endpoint", "status"]
        errors = {key: count for key, count in self._requests.items() if key[-1] >= 400}
        yield _counter("requests", "Requests", outcome, self._requests)
        yield _counter("errors", "Requests that failed", outcome, errors)
        yield _counter("tokens", "Tokens read and written", ["model", "kind"], self._tokens)
        yield _counter("lost_workers", "Workers that died", [], {(): self._lost_workers})
        yield _histogram("request_duration_seconds", "Time to answer", about, self._seconds)
        yield _histogram("batch_size", "Rows in a pass of the model", ["model"], self._rows)
        depth = GaugeMetricFamily("shoal_queue_depth", "Requests that wait or run", None, ["model"])
        for model in self._models:
            depth.add_metric([model], self._queued[model])
        yield depth


def _counter(name: str, help: str, labels: list[str], counts: Mapping[_Labels, int]) -> Metric:
    family = CounterMetricFamily(f"shoal_{name}", help, labels=labels)
    for key, count in counts.items():
        family.add_metric(list(map(str, key)), count)
    return family


def _histogram(
    name: str, help: str, labels: list[str], own: Mapping[_Labels, _Histogram]
) -> Metric:
    family = HistogramMetricFamily(f"shoal_{name}", help, labels=labels)
    for key, each in own.items():
        buckets = zip(map(floatToGoString, each.bounds), accumulate(each.counts), strict=True)
        family.add_metric(key, list(buckets), each.sum)
    return family

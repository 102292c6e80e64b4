"""What Prometheus is told. No label comes from a request."""

from collections import Counter as Tally
from functools import cache, partial

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from shoal.serve.exchange import Reply

_SECONDS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]
_ROWS = [2**power for power in range(12)]


class Metrics:
    """`queued` has each model's requests that are accepted and not yet answered."""

    def __init__(self, models: list[str], queued: Tally[str]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="shoal", registry=registry)
        histogram = partial(Histogram, namespace="shoal", registry=registry)
        about = ["model", "endpoint"]
        self._requests = cache(counter("requests", "Requests", [*about, "status"]).labels)
        self._errors = cache(counter("errors", "Requests that failed", [*about, "status"]).labels)
        self._tokens = cache(counter("tokens", "Tokens read and written", ["model", "kind"]).labels)
        seconds = histogram("request_duration_seconds", "Time to answer", about, buckets=_SECONDS)
        rows = histogram("batch_size", "Rows in a pass of the model", ["model"], buckets=_ROWS)
        self._seconds, self._rows = cache(seconds.labels), cache(rows.labels)
        self.lost_workers = counter("lost_workers", "Workers that died")
        depth = Gauge(
            "shoal_queue_depth", "Requests that wait or run", ["model"], registry=registry
        )
        for model in models:
            depth.labels(model).set_function(partial(queued.__getitem__, model))
            self._rows(model)

    def count_batch(self, model: str, rows: int) -> None:
        self._rows(model).observe(rows)

    def count_request(self, model: str, endpoint: str, reply: Reply, seconds: float) -> None:
        self._requests(model, endpoint, reply.status).inc()
        if reply.status >= 400:
            self._errors(model, endpoint, reply.status).inc()
            return
        self._seconds(model, endpoint).observe(seconds)
        if reply.prompt_tokens:
            self._tokens(model, "prompt").inc(reply.prompt_tokens)
        if reply.generated_tokens:
            self._tokens(model, "generated").inc(reply.generated_tokens)

    def reply(self) -> Reply:
        return Reply(generate_latest(self._registry), CONTENT_TYPE_PLAIN_0_0_4)

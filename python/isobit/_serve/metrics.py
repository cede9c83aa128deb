"""What /metrics shows, in Prometheus's format."""

from collections.abc import Callable

import prometheus_client as prometheus
from starlette.requests import Request
from starlette.responses import Response

_SECONDS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Counter(
            "isobit_requests", "Requests for inference, and all that failed.", ["model", "status"], registry=registry
        )
        self._seconds = prometheus.Histogram(
            "isobit_request_seconds", "The time to answer one.", ["model"], registry=registry, buckets=_SECONDS
        )
        self._batches = prometheus.Histogram(
            "isobit_batch_requests",
            "The requests that an engine took together.",
            ["model"],
            registry=registry,
            buckets=[2**power for power in range(9)],
        )
        self._queued = prometheus.Gauge("isobit_queued_requests", "Requests that wait.", ["model"], registry=registry)

    def watch_queue(self, model: str, length: Callable[[], int]) -> None:
        self._queued.labels(model).set_function(length)

    def batch_counter(self, model: str) -> Callable[[int], None]:
        return self._batches.labels(model).observe

    def count(self, model: str, status: int, seconds: float) -> None:
        self._requests.labels(model, status).inc()
        if status == 200:
            self._seconds.labels(model).observe(seconds)

    async def show(self, request: Request) -> Response:
        return Response(prometheus.generate_latest(self._registry), media_type=prometheus.CONTENT_TYPE_LATEST)

"""What /metrics shows to Prometheus."""

from collections.abc import Collection, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from doppler_engine.server.worker import ServedEngine

HUNG_UP = 499  # as nginx logs it

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_MEANINGS = {
    "running_samples": "Samples that have a place in a batch.",
    "waiting_samples": "Samples that wait for one.",
    "pages_in_use": "Cache pages that samples hold. Those that only the prefix cache keeps are free.",
    "prompt_tokens": "Prompt tokens that were computed.",
    "cached_prompt_tokens": "Prompt tokens that the prefix cache spared.",
    "generated_tokens": "Tokens that were drawn.",
    "drafted_tokens": "Tokens that were drafted.",
    "accepted_tokens": "Drafted tokens that were right.",
    "parkings": "Times that a sample's pages moved to the host for lack of room.",
    "decode_steps": "Steps of generated tokens.",
    "decode_rows": "The rows of those steps. Over their number, it is the mean batch.",
    "restarts": "Times that a failed step made the engine start again with empty caches.",
}


class Metrics(Collector):
    def __init__(self, engine: ServedEngine, routes: Collection[str]) -> None:
        self._engine, self._routes = engine, routes
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        meaning = f"Requests that have ended. Status {HUNG_UP} is a client that hung up."
        self._requests = Counter("doppler_requests", meaning, ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "doppler_request_seconds", "Of requests that succeeded.", ["route"], registry=registry, buckets=_SECONDS
        )
        self.first_chunk_seconds = Histogram(
            "doppler_first_chunk_seconds",
            "From queueing a stream to its first chunk.",
            registry=registry,
            buckets=_SECONDS,
        )
        self.queued = Gauge(
            "doppler_queued_requests", "Requests that count towards server.max_queue.", registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        occupancy, totals = self._engine.load
        for name, value in occupancy._asdict().items():
            yield GaugeMetricFamily(f"doppler_{name}", _MEANINGS[name], value)
        for name, value in totals.items():
            yield CounterMetricFamily(f"doppler_{name}", _MEANINGS.get(name, name), value)

    def count_request(self, path: str, status: int, seconds: float) -> None:
        route = path if path in self._routes else "other"  # or each wrong path would be kept for ever
        self._requests.labels(route, status).inc()
        if status == 200:
            self._seconds.labels(route).observe(seconds)

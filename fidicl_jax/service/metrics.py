"""The service's Prometheus metrics. No label holds users' text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    """They have a registry of their own, so that a process can run several services."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        own: dict = {"namespace": "fidicl", "registry": registry}
        ProcessCollector(registry=registry)
        self.requests = Counter("requests", "Requests to /predict", ["status"], **own)
        self.seconds = Histogram("request_seconds", "Time to answer a request", **own)
        self.in_flight = Gauge("requests_in_flight", "Requests being read or answered", **own)
        self.rows = Counter("rows", "Rows, by the reason for giving no label", ["reason"], **own)
        sizes = [2**power for power in range(9)]
        self.batch_rows = Histogram("batch_rows", "Rows in a batch", buckets=sizes, **own)
        self.loads = Counter("loads", "Attempts to load the classifier", ["result"], **own)

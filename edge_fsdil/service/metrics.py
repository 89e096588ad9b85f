"""Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from edge_fsdil.live.reading import Reading
from edge_fsdil.service.station import Announcement, Station

_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2)


class Metrics(Collector):
    def __init__(self, station: Station) -> None:
        self._station, self._registry = station, CollectorRegistry()
        self._frames = Counter("edge_fsdil_frames", "Frames classified", registry=self._registry)
        self._latency = Histogram(
            "edge_fsdil_latency_seconds", "From frame to label", buckets=_BUCKETS, registry=self._registry
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)
        station.listeners.append(self._observe)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        station, now = self._station, self._station.announcement
        states = GaugeMetricFamily("edge_fsdil_state", "1 for the class that is the state", labels=["label"])
        for name in station.classifier.status().classes:
            states.add_metric([name], name == now.label)
        yield states
        for name, meaning, value in (
            ("camera_available", "1 while frames arrive", now.available),
            ("camera_fps", "The camera's own rate", station.reading.camera_fps),
            ("unknown", "1 while the picture is unlike anything learned", now.available and now.label is None),
            ("confidence", "In the state, from 0 to 1", now.confidence),
            ("drift", "1 while pictures have long been unfamiliar", now.drift),
            ("version", "The version in use", now.version),
            ("learning", "1 while learning from the page or the API", station.job.is_running()),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"edge_fsdil_{name}", meaning, value)

    def _observe(self, reading: Reading, announcement: Announcement) -> None:
        if reading.latency_ms is not None:
            self._frames.inc()
            self._latency.observe(reading.latency_ms / 1000)

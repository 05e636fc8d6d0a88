"""Prometheus metrics under vLLM's names, and one log line per request. Neither holds any text."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from octavo.calls.progress import Progress
from octavo.cluster.routing.replica_set import ReplicaSet
from octavo.engine.request import Request

logger = logging.getLogger("ray.serve")

_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]


@dataclass(frozen=True)
class ModelMetrics:
    labels: tuple[str, str]  # the model's name and the gateway's
    finished: Counter  # still needs the finish reason
    prompt_tokens: Counter
    generation_tokens: Counter
    cache_queries: Counter
    cache_hits: Counter
    drafted: Counter
    accepted: Counter
    failovers: Counter
    moved: Counter
    rejected: Counter
    failed: Counter
    in_flight: Gauge
    callers: Gauge
    first_token: Histogram
    between_tokens: Histogram
    latency: Histogram


class Metrics:
    """Requests are counted by their gateway, so that a lost replica takes no counts with it."""

    def __init__(self, gateway: str) -> None:
        self.gateway = gateway
        self._registry = CollectorRegistry()
        labels = ["model_name", "gateway"]

        def counter(name: str, help: str, *more: str) -> Counter:
            return Counter(f"octavo:{name}", help, [*labels, *more], registry=self._registry)

        def gauge(name: str, help: str) -> Gauge:
            return Gauge(f"octavo:{name}", help, labels, registry=self._registry)

        def histogram(name: str, help: str) -> Histogram:
            name = f"octavo:{name}_seconds"
            return Histogram(name, help, labels, buckets=_SECONDS, registry=self._registry)

        self._finished = counter("request_success", "Samples that ended.", "finished_reason")
        # By their fields in `ModelMetrics`.
        self._families: dict[str, Any] = {
            "prompt_tokens": counter("prompt_tokens", "Prompt tokens."),
            "generation_tokens": counter("generation_tokens", "Generated tokens."),
            "cache_queries": counter(
                "prefix_cache_queries", "Prompt tokens looked up in the prefix cache."
            ),
            "cache_hits": counter("prefix_cache_hits", "Prompt tokens found in the prefix cache."),
            "drafted": counter("spec_decode_num_draft_tokens", "Draft tokens that were run."),
            "accepted": counter("spec_decode_num_accepted_tokens", "Draft tokens that were right."),
            "failovers": counter("failovers", "Requests moved off a lost replica."),
            "moved": counter("requests_moved", "Queued requests moved to a replica with no queue."),
            "rejected": counter("requests_rejected", "Calls refused because the queue was full."),
            "failed": counter("requests_failed", "Accepted requests that ended in an error."),
            "in_flight": gauge("num_requests_in_flight", "Requests accepted and not yet ended."),
            "callers": gauge("num_callers", "Callers that have such requests."),
            "first_token": histogram("time_to_first_token", "From acceptance to the first token."),
            "between_tokens": histogram("inter_token_latency", "Between the tokens of a sample."),
            "latency": histogram("e2e_request_latency", "From acceptance to the last token."),
        }

    def of_model(self, name: str) -> ModelMetrics:
        labels = (name, self.gateway)
        series = {field: family.labels(*labels) for field, family in self._families.items()}
        return ModelMetrics(labels, self._finished, **series)

    def own_text(self) -> str:
        return generate_latest(self._registry).decode()

    def cluster_text(self, replica_sets: Mapping[str, ReplicaSet], peers: Iterable[str]) -> bytes:
        """With each model's replicas, and the `own_text` of the other gateways."""
        families = {family.name: family for family in _replica_families(replica_sets)}
        for text in [self.own_text(), *peers]:
            for family in text_string_to_metric_families(text):
                if family.name.endswith("_created"):
                    continue
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        return generate_latest(_Collected(list(families.values())))


@dataclass(frozen=True)
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _replica_families(replica_sets: Mapping[str, ReplicaSet]) -> Iterator[Metric]:
    def gauge(name: str, help: str, *more: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"octavo:{name}", help, labels=[*labels, *more])

    def counter(name: str, help: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"octavo:{name}", help, labels=labels)

    labels = ["model_name", "replica"]
    running = gauge("num_requests_running", "Samples in the batch.")
    waiting = gauge("num_requests_waiting", "Samples waiting for a row or for blocks.")
    queued = gauge("queued_tokens", "Tokens that are known and not yet computed.")
    kv_usage = gauge("kv_cache_usage_perc", "Share of KV blocks in use; 1 is all.")
    callers = gauge("num_callers_waiting", "Callers that have samples waiting.")
    host_usage = gauge("host_cache_usage_perc", "Share of the host tier that holds prefixes.")
    version = gauge("weight_version", "How often its weights were replaced.", "version")
    preemptions = counter("num_preemptions", "Preemptions.")
    loaded = counter("host_cache_loaded_blocks", "Blocks that came back from the host tier.")
    replicas = GaugeMetricFamily("octavo:replicas", "Live replicas.", labels=labels[:1])
    for model, replica_set in replica_sets.items():
        replicas.add_metric([model], len(replica_set.live))
        for replica, heartbeat in replica_set.heartbeats.items():
            series = [model, replica]
            stats = heartbeat.stats
            weights = heartbeat.status.version
            running.add_metric(series, stats.num_running)
            waiting.add_metric(series, stats.num_waiting)
            queued.add_metric(series, heartbeat.queued_tokens)
            callers.add_metric(series, stats.num_waiting_callers)
            kv_usage.add_metric(series, heartbeat.kv_usage)
            host_usage.add_metric(series, heartbeat.host_usage)
            version.add_metric([*series, weights.label], weights.serial)
            preemptions.add_metric(series, stats.num_preemptions)
            loaded.add_metric(series, stats.num_loaded_blocks)
    yield from (replicas, running, waiting, queued, callers, kv_usage, host_usage, version)
    yield from (preemptions, loaded)


class RequestRecord:
    """Follows one request, and logs it on leaving the `with`."""

    def __init__(self, request: Request, metrics: ModelMetrics, arrival: float) -> None:
        self._request = request
        self._metrics = metrics
        self._start = arrival
        self._last_token_at: dict[int, float] = {}  # by sample
        self._replica: str | None = None
        self._num_cached = 0
        self._num_generated = 0
        self._unfinished = set(request.samples)
        self._error: str | None = None

    def add(self, progress: Progress) -> None:
        metrics = self._metrics
        now = time.monotonic()
        if self._replica is None:
            self._num_cached = progress.deltas[0].num_cached_tokens
            metrics.first_token.observe(now - self._start)
            metrics.prompt_tokens.inc(len(self._request.input_token_ids))
            metrics.cache_queries.inc(len(self._request.input_token_ids))
            metrics.cache_hits.inc(self._num_cached)
        self._replica = progress.replica
        for delta in progress.deltas:
            count = len(delta.token_ids)
            before = self._last_token_at.get(delta.index)
            if before is not None:
                for _ in range(count):  # tokens that piled up share their wait
                    metrics.between_tokens.observe((now - before) / count)
            self._last_token_at[delta.index] = now
            self._num_generated += count
            metrics.generation_tokens.inc(count)
            if delta.num_drafted or delta.num_accepted:
                metrics.drafted.inc(delta.num_drafted)
                metrics.accepted.inc(delta.num_accepted)
            self._error = self._error or delta.error
            has_ended = delta.finish_reason is not None and delta.error is None
            if has_ended and delta.index in self._unfinished:  # a restart ends a sample twice
                self._unfinished.remove(delta.index)
                metrics.finished.labels(*metrics.labels, delta.finish_reason).inc()

    def failed_over(self, loss: Exception) -> None:
        self._metrics.failovers.inc()
        logger.warning("request %s moves to another replica: %s", self._request.request_id, loss)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        metrics = self._metrics
        seconds = time.monotonic() - self._start
        if self._error or isinstance(error, Exception):
            outcome = f"failed ({self._error or error})"
            metrics.failed.inc()
        elif self._unfinished:
            outcome = "aborted"
            metrics.finished.labels(*metrics.labels, "abort").inc(len(self._unfinished))
        else:
            outcome = "finished"
            metrics.latency.observe(seconds)
        logger.info(
            "request %s %s: model=%r replica=%s prompt=%d cached=%d generated=%d seconds=%.3f",
            self._request.request_id,
            outcome,
            metrics.labels[0],
            self._replica,
            len(self._request.input_token_ids),
            self._num_cached,
            self._num_generated,
            seconds,
        )

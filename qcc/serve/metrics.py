"""What `/metrics` shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from qcc.llm import Statistics

_SECONDS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"qcc_{name}", about, labels, registry=registry)

        def gauge(name: str, about: str) -> Gauge:
            return Gauge(f"qcc_{name}", about, registry=registry)

        def histogram(name: str, about: str) -> Histogram:
            return Histogram(f"qcc_{name}_seconds", about, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Completions. 499 is a client that left.", "status")
        self.generated_tokens = counter("generated_tokens", "Tokens of answers.")
        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts, for each choice.")
        self._cached_tokens = counter(
            "cached_tokens", "Those of them that were not computed again."
        )
        self.evictions = counter("evictions", "Times that a sequence gave its cache to older ones.")
        self._running = gauge("running_sequences", "Those that share the steps.")
        self._waiting = gauge("waiting_sequences", "Those that wait for a place, or for the cache.")
        self._cache = gauge(
            "cache_bytes", "The cache that is set aside, counting shared pages twice."
        )
        self._first_token = histogram("first_token", "From a request's arrival to its first token.")
        self.duration = histogram("request", "From a request's arrival to the end of its reply.")

    def count_prompt(self, noted: Statistics, seconds: float) -> None:
        self._prompt_tokens.inc(noted.prompt_tokens)
        self._cached_tokens.inc(noted.reused_tokens)
        self._first_token.observe(seconds)

    def set_load(self, running: int, waiting: int, cache_bytes: int) -> None:
        self._running.set(running)
        self._waiting.set(waiting)
        self._cache.set(cache_bytes)

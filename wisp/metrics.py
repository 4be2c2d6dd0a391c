"""Counters and histograms in Prometheus's text format. Every label value comes from a closed set."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from wisp.failures import Reason
from wisp.records.rules import Decision
from wisp.records.runs import Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKET_BOUNDS = (0.005, 0.025, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)

RECORDED: list["Counter | Histogram"] = []  # each adds itself


class Counter:
    """Each of its `series` is there from the start, since an alert misses one that first appears at 1."""

    def __init__(
        self,
        name: str,
        description: str,
        labels: Sequence[str] = (),
        series: Iterable[tuple[str, ...]] = ((),),
    ) -> None:
        self._name, self._description, self._labels = name, description, labels
        self._counts = dict.fromkeys(series, 0)
        RECORDED.append(self)

    def add(self, *values: str, amount: int = 1) -> None:
        self._counts[values] = self._counts.get(values, 0) + amount

    def lines(self) -> Iterator[str]:
        yield from _header(self._name, self._description, "counter")
        for values, count in self._counts.items():
            yield _sample(self._name, zip(self._labels, values, strict=True), count)


class Histogram:
    def __init__(self, name: str, description: str) -> None:
        self._name, self._description = name, description
        self._counts = [0] * (len(_BUCKET_BOUNDS) + 1)
        self._sum = 0.0
        RECORDED.append(self)

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_BUCKET_BOUNDS, seconds)] += 1
        self._sum += seconds

    def lines(self) -> Iterator[str]:
        yield from _header(self._name, self._description, "histogram")
        total = 0
        for bound, count in zip((*_BUCKET_BOUNDS, "+Inf"), self._counts, strict=True):
            total += count
            yield _sample(f"{self._name}_bucket", [("le", str(bound))], total)
        yield f"{self._name}_sum {self._sum}"
        yield f"{self._name}_count {total}"


def gauge(name: str, description: str, value: int) -> Iterator[str]:
    yield from _header(name, description, "gauge")
    yield f"{name} {value}"


def one_of(name: str, description: str, label: str, options: Iterable[str], current: str) -> Iterator[str]:
    """A gauge with a series for each option, which is 1 for the current one and 0 for the others."""
    yield from _header(name, description, "gauge")
    for option in options:
        yield _sample(name, [(label, option)], int(option == current))


def _header(name: str, description: str, kind: str) -> tuple[str, str]:
    return f"# HELP {name} {description}", f"# TYPE {name} {kind}"


def _sample(name: str, labels: Iterable[tuple[str, str]], value: int) -> str:
    pairs = ",".join(f'{label}="{text}"' for label, text in labels)
    return f"{name}{{{pairs}}} {value}" if pairs else f"{name} {value}"


_ENDINGS = (Status.COMPLETED, "none"), (Status.CANCELLED, "none"), *product([Status.FAILED], Reason)
RUNS = Counter("wisp_runs_total", "Runs that have ended.", ["status", "reason"], _ENDINGS)
RUN_SECONDS = Histogram("wisp_run_duration_seconds", "Time from a Run's acceptance to its outcome.")
MODEL_SECONDS = Histogram("wisp_model_request_duration_seconds", "Time that each model request took.")
TOKENS = Counter(
    "wisp_tokens_total", "Tokens, as the proxy counted them.", ["direction"], product(["input", "output"])
)
TOOL_CALLS = Counter(
    "wisp_tool_calls_total",
    "Tool calls, allowed or not.",
    ["decision", "ok"],
    product(Decision, ["true", "false"]),
)
CONFIRMATIONS = Counter(
    "wisp_confirmations_total",
    "Decisions that people have given.",
    ["decision"],
    product(["approve", "deny", "allow_project", "allow_global"]),
)
LOG_LINES_DROPPED = Counter("wisp_log_lines_dropped_total", "Log lines that could not be written.")
WEBHOOK_DELIVERIES = Counter(
    "wisp_webhook_deliveries_total",
    "What became of deliveries.",
    ["result"],
    product(["delivered", "postponed", "failed"]),
)

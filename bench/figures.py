"""The rows of the published tables: which samples each shows, beside what, and with what target."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchmark import Result

HEADING = ("", "ckpt", "The alternative", "Ratio", "Target")


@dataclass(frozen=True)
class Figure:
    """`source` is the name of a measurement, a space, and the name of one of its samples."""

    source: str
    name: str = "ckpt"

    def record(self, results: Result) -> Result:
        found: Result = results["measurements"].get(self.source.split()[0], {})
        return found

    def samples(self, results: Result) -> list[float]:
        """What a failed measurement has noted may be of a broken job, and does not count."""
        record = self.record(results)
        is_measured = record.get("state") == "measured"
        return list(record["samples"][self.source.partition(" ")[2]]) if is_measured else []

    def median(self, results: Result) -> float | None:
        samples = self.samples(results)
        return statistics.median(samples) if samples else None

    def cell(self, results: Result, unit: str) -> str:
        if samples := self.samples(results):
            return spread(samples, unit)
        record = self.record(results)
        if record.get("state") == "skipped":
            return f"not run, since {record['reason']}"
        return str(record.get("state", "not run"))


@dataclass(frozen=True)
class Target:
    bound: float
    is_ratio: bool = False
    is_least: bool = False

    def text(self, unit: str) -> str:
        size = f"ratio {self.bound:g}" if self.is_ratio else f"{self.bound:g} {unit}".strip()
        return size + " or more" * self.is_least

    def is_met(self, value: float) -> bool:
        return value >= self.bound if self.is_least else value <= self.bound


@dataclass(frozen=True)
class Row:
    """A headline is also in the README and in the chart."""

    label: str
    source: str
    other: Figure | None = None
    target: Target | None = None
    unit: str = "s"
    is_headline: bool = False

    @property
    def ours(self) -> Figure:
        return Figure(self.source)

    def ratio(self, results: Result) -> float | None:
        ours, other = self.ours.median(results), self.other and self.other.median(results)
        return ours / other if ours is not None and other else None

    def cells(self, results: Result) -> list[str]:
        other, ratio, verdict = self.other, self.ratio(results), ""
        if self.target:
            verdict = self.target.text(self.unit)
            value = ratio if self.target.is_ratio else self.ours.median(results)
            if value is not None:
                verdict += ": met" if self.target.is_met(value) else ": **missed**"
        return [
            self.label,
            self.ours.cell(results, self.unit),
            f"{other.name}: {other.cell(results, self.unit)}" if other else "",
            "" if ratio is None else number(ratio),
            verdict,
        ]


def number(value: float) -> str:
    return f"{value:.{3 if abs(value) < 0.1 else 2 if value < 10 else 1}f}"


def spread(samples: Sequence[float], unit: str) -> str:
    """The median, and the range if there are several."""
    text = f"{number(statistics.median(samples))} {unit}".strip()
    return text + f" ({number(min(samples))} to {number(max(samples))})" * (len(samples) > 1)


def markdown(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |".replace("|  ", "| ") for cells in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def card(results: Result) -> str:
    return "SIMULATED GPU" if results["simulated"] else results["host"]["gpu"] or "host with no GPU"


def summary(results: Result) -> str:
    """The rows of the measurements that the results have."""
    tables = (*TABLES.values(), INTERFACES)
    rows = [row for table in tables for row in table if row.ours.record(results)]
    return markdown(HEADING, [row.cells(results) for row in rows]) if rows else ""


def stock(source: str) -> Figure:
    return Figure(source, "stock")


def async_save(trainer: str) -> Figure:
    return Figure(f"stall.{trainer}-async stall", "`async_save`")


def ratio(bound: float) -> Target:
    return Target(bound, is_ratio=True)


COLD_START, SLEEP, ALONE = "cold start", "sleep mode", Figure("nodes.1 stall", "alone")
# fmt: off
TABLES = {
    "saving": [
        Row("`save --stop` of a 7 GiB job to disk", "save.disk save", stock("save.stock save"),
            is_headline=True),
        Row("`restore` of a 7 GiB job from disk", "save.disk restore", stock("save.stock restore"),
            is_headline=True),
        Row("Its snapshot", "save.disk size", stock("save.stock size"), unit="GiB"),
        Row("That save's share of the disk's ceiling", "save.disk save share", None,
            Target(0.88, is_least=True), unit=""),
        Row("That restore's share", "save.disk restore share", unit=""),
        Row("`restore` from the cache of a bucket", "save.cache cache",
            Figure("save.cache directory", "a directory"), ratio(1.1)),
        Row("Pause of its `migrate`", "save.migrate migrate pause", stock("save.stock both"),
            Target(3.0)),
        Row("Pauses of `migrate --precopy` of a tracked 33 GiB job", "large.precopy migrate pause",
            stock("large.stock swap"), Target(1.5)),
        Row("Pause of a `save` of a tracked 70 GiB job", "save.huge save pause",
            stock("roomy.stock save")),
        Row("Its `restore` from disk", "save.huge restore", stock("roomy.stock restore")),
    ],
    "stalls": [
        Row("Stall of a trainer with 1 GiB of state", "stall.small stall", async_save("small"),
            is_headline=True),
        Row("Stall of a trainer with 15 GiB of state", "stall.plain stall", async_save("torch"),
            Target(0.9), is_headline=True),
        Row("The same with `ckpt.torch`", "stall.torch stall", async_save("torch"), Target(0.6)),
        Row("Its snapshot, against its live tensors", "stall.torch size against live", None,
            Target(1.0), unit=""),
        Row("Stall with 39 GiB of state and `ckpt.torch`", "stall.full stall", async_save("full"),
            ratio(0.7), is_headline=True),
        Row("What all its steps lose to that save", "stall.full lost",
            Figure("stall.full-async lost", "`async_save`")),
        Row("Pause with 16 GiB of host memory", "memory.saves first pause",
            stock("memory.stock save"), Target(0.7)),
        Row("Pause of its next save", "memory.saves next pause", stock("memory.stock save"),
            Target(0.7)),
        Row("A whole later round of its series", "memory.series later", stock("memory.stock save"),
            Target(3.0)),
    ],
    "starting": [
        Row("vLLM's first token after a `restore` from tmpfs", "vllm.tmpfs first token",
            Figure("vllm.tmpfs cold start", COLD_START), Target(1.15)),
        Row("vLLM's first token after a `restore` from disk", "vllm.disk first token",
            Figure("vllm.disk cold start", COLD_START), is_headline=True),
    ],
    "sharing": [
        Row("First token of a parked vLLM", "vllm.parked wake", Figure("vllm.sleep wake", SLEEP),
            ratio(0.5)),
        Row("First token of two vLLMs that take turns on a GPU", "vllm.pair pair",
            Figure("vllm.sleep pair", SLEEP), ratio(0.4), is_headline=True),
        Row("First token of a parked vLLM with 24 GiB of KV cache", "vllm.cached wake",
            Figure("vllm.sleep wake", SLEEP), Target(0.65), is_headline=True),
        Row("`suspend --keep-buffer` and `resume` of a tracked 33 GiB job", "large.swap kept",
            stock("large.stock swap"), is_headline=True),
        Row("The same with `--keep-context`", "large.park kept", stock("large.stock swap"),
            ratio(0.025)),
    ],
    "notice": [
        Row("From notice to exit, at the worst moment", "notice.trainer worst",
            Figure("notice.trainer stop", "`save --stop`"), ratio(1.2)),
    ],
    "nodes": [
        Row("Stall on 2 nodes", "nodes.2 stall", ALONE, ratio(1.3)),
        Row("Stall on 32 nodes", "nodes.32 stall", ALONE, ratio(1.3)),
        Row("Meeting of 32 nodes", "nodes.32 meeting", None, Target(0.3)),
    ],
    "tracking": [Row("Change in tokens per second", "tracking.cost change", unit="%")],
}
# fmt: on
# These show a gap between ckpt's own interfaces, and are not published.
INTERFACES = [
    Row(
        f"{step.capitalize()} of the {size} job through {label}",
        f"interfaces.{size}-{way} {step}",
        Figure(f"interfaces.{size}-command {step}", "the command"),
    )
    for size in ("small", "huge")
    for way, label in (("python", "Python"), ("runc", "runc"))
    for step in ("save", "restore")
]

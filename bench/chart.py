"""Draws docs/performance.svg from the speed-ups in docs/performance.md. Needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
TIMED_ROW = re.compile(r"^\| ([^|]+) \| ([\d.]+) s [^|]*\| ([\d.]+) s [^|]*\| ([\d.]+x) \|", re.M)


def main() -> None:
    rows = TIMED_ROW.findall((DOCS / "performance.md").read_text().replace("`", ""))
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ckpt"})
    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    places = range(len(rows))
    for name, column, shift, colour in (("stock", 1, -0.2, "#aaa"), ("ckpt", 2, 0.2, "#17a")):
        seconds = [float(row[column]) for row in rows]
        bars = axes.barh([y + shift for y in places], seconds, 0.38, label=name, color=colour)
        gains = [f" ({row[3]})" if name == "ckpt" else "" for row in rows]
        labels = [f"{value:.1f} s{gain}" for value, gain in zip(seconds, gains, strict=True)]
        axes.bar_label(bars, labels, padding=3)
    axes.set_yticks(places, [row[0] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("seconds")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

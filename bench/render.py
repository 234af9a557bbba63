"""Writes the tables of docs/performance.md, its chart and the README's table, from a JSON file of
bench/end_to_end.py. Each table lies between a line "<!-- figures... -->" and "<!-- /figures -->".
"""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

from benchmark import Result
from figures import HEADING, TABLES, card, markdown, number
from harness import SOURCE

HEADLINES = [row for table in TABLES.values() for row in table if row.is_headline]
# A label, ckpt's seconds, and the alternative's name and seconds.
Pair = tuple[str, float, str, float]
BAR_WIDTH, PAIR_HEIGHT = 480, 66


def chart(title: str, pairs: Sequence[Pair]) -> str:
    """Each pair has its own scale, since the times range from milliseconds to minutes."""
    height = 40 + PAIR_HEIGHT * len(pairs)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]

    def write(x: float, y: int, text: str, more: str = "") -> None:
        lines.append(f'<text x="{x:.0f}" y="{y}"{more}>{escape(text.replace("`", ""))}</text>')

    write(12, 22, f"{title}. Shorter is better, and each pair has its own scale.", ' fill="#555"')
    for index, (label, ours, name, other) in enumerate(pairs):
        top = 50 + index * PAIR_HEIGHT
        write(12, top, label, ' font-weight="bold"')
        for y, who, seconds, colour in ((6, "ckpt", ours, "#17a"), (24, name, other, "#aaa")):
            width = max(BAR_WIDTH * seconds / max(ours, other), 1)
            place = f'x="12" y="{top + y}" width="{width:.0f}" height="15"'
            lines.append(f'<rect {place} fill="{colour}"/>')
            write(18 + width, top + y + 12, f"{who}: {number(seconds)} s")
    return "\n".join([*lines, "</svg>\n"])


def headline_pairs(results: Result) -> list[Pair]:
    return [
        (row.label, ours, row.other.name, other)
        for row in HEADLINES
        if row.other and (ours := row.ours.median(results)) and (other := row.other.median(results))
    ]


def origin(results: Result) -> str:
    host, records = results["host"], results["measurements"].values()
    measured = [record for record in records if record["state"] == "measured"]
    dates = " and ".join(sorted({record["date"] for record in measured}))
    builds = len({record["build"] for record in measured})
    which = "one build" if builds == 1 else f"{builds} builds"
    return (
        f"The figures were measured on {dates}, with {which} of ckpt. "
        f"The host has one {card(results)}, driver {host['driver']}, {host['cores']} cores and "
        f"{host['ram_gib']} GiB of RAM.\nEach figure is a median, with its range in brackets. One "
        "without a range is from a single run."
    )


def readme_table(results: Result) -> str:
    def cell(seconds: float | None) -> str:
        return "not measured" if seconds is None else f"{number(seconds)} s"

    rows = [
        [row.label, cell(row.ours.median(results)), f"{other.name}: {cell(other.median(results))}"]
        for row in HEADLINES
        if (other := row.other)
    ]
    return markdown([f"On one {card(results)}", *HEADING[1:3]], rows)


def with_blocks(page: Path, blocks: Mapping[str, str]) -> str:
    text = page.read_text()
    for name, block in blocks.items():
        opening = f"<!-- {name} -->\n"
        # Up to the next mark of any kind, so that a lost end cannot take the prose with it.
        found = list(re.finditer(f"^{opening}((?:(?!<!--).*\n)*)<!-- /figures -->$", text, re.M))
        if len(found) != 1:
            sys.exit(f"{page} must have one line {opening.strip()}, and then <!-- /figures -->.")
        text = f"{text[: found[0].start(1)]}{block}\n{text[found[0].end(1) :]}"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--into", type=Path, default=SOURCE, metavar="DIR", help="another checkout")
    options = parser.parse_args()
    results = json.loads(options.json.read_text())
    if (results["simulated"] or not results["host"]["gpu"]) and options.into.samefile(SOURCE):
        parser.error(f"{options.json} is not from a GPU. Render it --into a copy of the docs.")
    readme, page = options.into / "README.md", options.into / "docs/performance.md"
    tables = {
        f"figures: {name}": markdown(HEADING, [row.cells(results) for row in rows])
        for name, rows in TABLES.items()
    }
    texts = {
        readme: with_blocks(readme, {"figures": readme_table(results)}),
        page: with_blocks(page, {"figures: origin": origin(results)} | tables),
        page.with_suffix(".svg"): chart(card(results), headline_pairs(results)),
    }
    for file, text in texts.items():
        file.write_text(text)


if __name__ == "__main__":
    main()

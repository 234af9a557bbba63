#!/usr/bin/python3
"""Writes the table that ends docs/monitoring.md, from core/base/error_ids.inc.

With --check it changes nothing, and fails if the table is out of date.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEAD = "| About | Id | Meaning |\n|---|---|---|\n"


def rows() -> Iterator[str]:
    for group in (ROOT / "core/base/error_ids.inc").read_text().split("\n\n")[1:]:
        heading = group.splitlines()[0].removeprefix("// ") + " "
        for ids, meaning in re.findall(r"(CKPT_ERROR_ID[^/]*)// (.*)", group):
            names = ", ".join(f"`{name}`" for name in re.findall(r'"(.*?)"', ids))
            yield f"| {heading}| {names} | {meaning} |\n"
            heading = ""


page = ROOT / "docs/monitoring.md"
text = page.read_text().partition(HEAD)[0] + HEAD + "".join(rows())
if sys.argv[1:] != ["--check"]:
    page.write_text(text)
elif text != page.read_text():
    sys.exit("The list of error ids in docs/monitoring.md is out of date. Run tools/error-list.py.")

"""bench/end_to_end.py and bench/render.py, with small jobs. No time is asserted."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from containers import RUNC
from harness import SOURCE, process_state
from rig import BUILD, need

pytestmark = pytest.mark.simulated

BENCH = SOURCE / "bench"
BLOCK = re.compile(r"^(<!-- figures.* -->\n)((?:.*\n)*?)(<!-- /figures -->)$", re.M)
# Each job notes its PID and leaves a file in /dev/shm. Only the hang has a limit that can run out.
# The stranger is a child that the benchmark has not started, and so must not end.
FAULTY_PARTS = """
import os, subprocess, sys, time
stranger = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
sys.path.insert(0, os.environ["BENCH"])
import end_to_end
from plan import Measurement, Needs, Workload, alone

def start(bench):
    words = 'echo $$ >>"$PIDS"; touch "/dev/shm/$MARK"; echo $$ ready; exec sleep 600'
    return bench.start(["sh", "-c", words]).wait_ready()

def hang(bench, job):
    (bench.disk / "big").touch()
    time.sleep(600)

def fail(bench, job):
    bench.ckpt("restore", "restore", "--from", bench.disk / "absent")

def work(bench, job):
    bench.samples["alive"] += [job.alive(), os.path.exists(f"/proc/{stranger.pid}/fd/0")]
    bench.samples["files"].append(len(list(bench.disk.iterdir())))

steps = [Measurement("hang", hang, 0.005), Measurement("fail", fail, 9), Measurement("ok", work, 9)]
steps.append(Measurement("long", work, 9999))
lacking = alone("lacks", print, 9, Needs(programs=["no-such-server"]))
end_to_end.SLACK_SECONDS = 0
end_to_end.WARM_UP = Workload(start, 0, Needs(), [])
end_to_end.main({"faulty": [Workload(start, 9, Needs(), steps), lacking]})
"""


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def measure(rig, *arguments, program=BENCH / "end_to_end.py", code=0):
    """Returns the results, once sure that nothing is left on the disk."""
    (disk := rig.path("disk")).mkdir(exist_ok=True)
    places = ["--tree", BUILD, "--disk", disk, "--json", rig.path("figures.json")]
    flags = ["--simulate", "--runs", 1, "--patience", 100, "--minutes", 10]
    done = python(program, *places, *flags, *arguments, env=rig.env)
    assert done.returncode == code, done.stdout + done.stderr
    assert list(disk.iterdir()) == []
    return json.loads(rig.path("figures.json").read_text())


def labels(page):
    rows = (line for block in BLOCK.findall(page) for line in block[1].splitlines())
    return [line.split("|")[1] for line in rows if line.startswith("| ")]


def test_parts_add_up_and_replace_only_the_tables_of_a_copy(rig):
    measure(rig, "large.stock")
    results = measure(rig, "large.swap", "large.precopy")
    assert results["simulated"] is True
    states = {name: record["state"] for name, record in results["measurements"].items()}
    names = "warm-up.driver", "large.stock", "large.swap", "large.precopy"
    assert states == dict.fromkeys(names, "measured")

    page, readme = rig.path("copy/docs/performance.md"), rig.path("copy/README.md")
    page.parent.mkdir(parents=True)
    before = Path(shutil.copy(SOURCE / "docs/performance.md", page)).read_text()
    readme.write_text("Above\n<!-- figures -->\nOld\n<!-- /figures -->\nBelow\n")
    render = [BENCH / "render.py", rig.path("figures.json")]
    done = python(*render, "--into", readme.parent)
    assert done.returncode == 0, done.stderr
    after = page.read_text()
    assert BLOCK.sub(r"\1\3", after) == BLOCK.sub(r"\1\3", before)
    assert labels(after) == labels(before) != []
    assert re.search(
        r"--precopy.* \| [\d.]+ s \| stock: [\d.]+ s \| [\d.]+ \| 1.5 s: \S+ \|", after
    )
    assert "| Stall on 2 nodes | not run | alone: not run | | ratio 1.3 |" in after
    assert re.fullmatch(r"Above\n<!-- figures -->\n(\|.*\n)+<!.*>\nBelow\n", readme.read_text())
    chart = "".join(ElementTree.parse(page.with_suffix(".svg")).getroot().itertext())
    assert "suspend --keep-buffer" in chart
    assert all("SIMULATED" in text for text in (after, readme.read_text(), chart))

    # A checkout of its own, so that a fault here cannot reach the real docs.
    for folder in ("bench", "tests/support"):
        shutil.copytree(SOURCE / folder, readme.parent / folder, ignore=lambda *_: ["__pycache__"])
    page.write_text(before)
    refused = python(readme.parent / "bench/render.py", rig.path("figures.json"))
    assert refused.returncode == 2 and "not from a GPU" in refused.stderr
    assert page.read_text() == before


@pytest.mark.unprivileged
def test_the_published_figures_are_those_of_the_benchmarks_file(tmp_path):
    names = "README.md", "docs/performance.md", "docs/performance.svg"
    (tmp_path / "docs").mkdir()
    for name in names:
        shutil.copy(SOURCE / name, tmp_path / name)
    done = python(BENCH / "render.py", BENCH / "figures.json", "--into", tmp_path)
    assert done.returncode == 0, done.stderr
    for name in names:
        assert (tmp_path / name).read_text() == (SOURCE / name).read_text()


def test_a_job_is_timed_through_each_interface(rig):
    need(RUNC)
    names = [f"interfaces.small-{way}" for way in ("command", "python", "runc")]
    records = measure(rig, *names)["measurements"]
    for name in names:
        assert [len(records[name]["samples"][step]) for step in ("save", "restore")] == [1, 1]


def test_what_hangs_fails_or_lacks_something_costs_no_other_row_and_leaves_nothing(rig):
    rig.path("faulty.py").write_text(FAULTY_PARTS)
    mark = f"{rig.spool.name}-mark"
    rig.env |= {"BENCH": str(BENCH), "PIDS": str(rig.path("pids")), "MARK": mark}
    records = measure(rig, program=rig.path("faulty.py"), code=1)["measurements"]
    hang, fail, ok, lacks = (records[f"faulty.{n}"] for n in ("hang", "fail", "ok", "lacks"))
    assert hang["state"] == "timed out"
    assert fail["state"] == "failed" and "absent" in fail["reason"]
    assert (ok["state"], ok["samples"]) == ("measured", {"alive": [True, True], "files": [0]})
    assert (lacks["state"], lacks["reason"]) == ("skipped", "it needs no-such-server")
    assert records["faulty.long"]["reason"] == "no time was left"
    pids = rig.path("pids").read_text().split()
    assert len(pids) == 3 and not any(map(process_state, pids))
    assert not Path("/dev/shm", mark).exists()

"""docs/getting-started.md works as written.

Its `python` block is the job, its `sh` blocks run in one shell, and its `text` blocks are what some
of those print. Each kind of job gets its ckpt from another package.
"""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from harness import Job
from manual import HOLD_GPU_MEMORY, Page, PlainShell, blocks_of
from packages import unpack
from rig import CKPT, REAL_GPU

PAGE = "docs/getting-started.md"
(SCRIPT,) = blocks_of(PAGE, "python")

# For hosts without PyTorch: it logs as the page's script does.
STAND_IN = f"""{HOLD_GPU_MEMORY}
import itertools, time

for step in itertools.count(1):
    print(f"step {{step}} loss 0", flush=True)
    time.sleep(0.1)
"""


def steps_in(text):
    return [int(step) for step in re.findall(r"^step (\d+) ", text, re.M)]


def assert_shows(printed, shown):
    """Notes about this host may come in between."""
    for line in shown.splitlines():
        assert line in printed.splitlines()


@pytest.mark.parametrize("job", ["pytorch", pytest.param("stand-in", marks=pytest.mark.simulated)])
def test_the_commands_do_what_the_page_says(rig, job):
    if job == "pytorch" and not REAL_GPU and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    directory, log = rig.path("empty"), rig.new_log()
    directory.mkdir()
    (directory / "train.py").write_text(SCRIPT if job == "pytorch" else STAND_IN)
    # A failed test shows the rig's logs.
    (directory / "train.log").symlink_to(log)
    # A GPU host gets an installed tree, which cannot be packed.
    tree = CKPT.parents[1] if REAL_GPU else unpack(rig, "DEB" if job == "pytorch" else "TGZ")
    shell = PlainShell(rig, [tree / "bin", Path(sys.executable).parent])
    shell.run("cd empty")

    of_host, refusal, of_job = blocks_of(PAGE, "text")
    with Page(PAGE) as page:
        assert_shows(shell.run(page.next("ckpt check")), of_host)
        shell.run(page.next("ckpt run"))
        saved = shell.run(page.next("ckpt save"))
        restored = shell.run(page.next("ckpt restore"))
        pid = shell.value_of("echo $pid")
        shell.run(page.next("ckpt verify"))
        assert_shows(shell.run(page.next("exit code")), refusal.replace("4242", pid))
        assert_shows(shell.run(page.next("ckpt check")), of_job)
        shell.run(page.next("kill"))
    Job(int(pid), log).reap()

    assert re.search(r"^Saved and stopped process .* stored\) in .* s, paused for ", saved, re.M)
    if REAL_GPU or job == "stand-in":
        assert "stream engine" in saved
    assert steps_in(restored)[-1] > steps_in(saved)[-1]
    steps = steps_in(log.read_text())
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.unprivileged
def test_the_script_is_valid_python_even_where_it_cannot_run():
    compile(SCRIPT, "train.py", "exec")

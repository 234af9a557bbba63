"""docs/getting-started.md works as written.

Its `python` block is the job, its `sh` blocks run in one shell, and a `text` block is what the
block before it prints. Each kind of job gets its ckpt from another package.
"""

import contextlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import Job, descendants
from packages import unpack
from rig import CKPT, REAL_GPU, SOURCE

PAGE = (SOURCE / "docs/getting-started.md").read_text()
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```$", PAGE, re.M | re.S)
(SCRIPT,) = (text for language, text in BLOCKS if language == "python")
SEPARATOR = "--- next block ---\n"

# For hosts without PyTorch: it holds GPU memory, and logs as the page's script does.
STAND_IN = """
import ctypes, itertools, time

cuda = ctypes.CDLL("libcuda.so.1")
context, memory = ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(8 << 20)) == 0
for step in itertools.count(1):
    print(f"step {step} loss 0", flush=True)
    time.sleep(0.1)
"""


def commands_and_outputs():
    """Each block of commands, with the output that the page shows for it or None."""
    return [
        (text, following if kind == "text" else None)
        for (language, text), (kind, following) in zip(BLOCKS, [*BLOCKS[1:], ("", "")], strict=True)
        if language == "sh"
    ]


def end_processes_in(directory):
    """Restored jobs come to us as orphans, whichever command the shell stopped at."""
    for pid in descendants(os.getpid())[1:]:
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/cwd").readlink() == directory:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def run_in_one_shell(rig, programs, directory, blocks):
    """Returns what each block printed, and the last value of $pid."""
    path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), rig.env["PATH"]])
    script = f"printf %s '{SEPARATOR}'\n".join([*blocks, "echo $pid"])
    transcript = rig.path("transcript")
    rig.callback(end_processes_in, directory)
    with transcript.open("a") as output:
        shell = subprocess.run(
            ["timeout", "180", "bash", "-e", "-c", script],
            cwd=directory,
            env=rig.env | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            check=False,
        )
    logs = [file.read_text()[-4000:] for file in (transcript, *directory.glob("*.log"))]
    assert shell.returncode == 0, "\n".join(logs)
    *printed, pid = transcript.read_text().split(SEPARATOR)
    return printed, int(pid)


def steps_in(text):
    return [int(step) for step in re.findall(r"^step (\d+) ", text, re.M)]


@pytest.mark.parametrize("job", ["pytorch", pytest.param("stand-in", marks=pytest.mark.simulated)])
def test_the_commands_do_what_the_page_says(rig, job):
    if job == "pytorch" and not REAL_GPU and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    directory = rig.path("empty")
    directory.mkdir()
    (directory / "train.py").write_text(SCRIPT if job == "pytorch" else STAND_IN)
    blocks, shown = zip(*commands_and_outputs(), strict=True)

    # A GPU host gets an installed tree, which cannot be packed.
    tree = CKPT.parents[1] if REAL_GPU else unpack(rig, "DEB" if job == "pytorch" else "TGZ")
    printed, pid = run_in_one_shell(rig, tree / "bin", directory, blocks)
    Job(pid, directory / "train.log").reap()

    for expected, actual in zip(shown, printed, strict=True):
        # Notes about this host may come in between.
        for line in (expected or "").replace("4242", str(pid)).splitlines():
            assert line in actual.splitlines()
    by_command = dict(zip(blocks, printed, strict=True))
    saved, restored = (
        next(output for block, output in by_command.items() if command in block)
        for command in ("ckpt save", "ckpt restore")
    )
    assert re.search(r"^Saved and stopped process .* stored\) in .* s, paused for ", saved, re.M)
    if REAL_GPU or job == "stand-in":
        assert "stream engine" in saved
    assert steps_in(restored)[-1] > steps_in(saved)[-1]
    steps = steps_in((directory / "train.log").read_text())
    assert steps == list(range(1, len(steps) + 1))


@pytest.mark.unprivileged
def test_the_script_is_valid_python_even_where_it_cannot_run():
    compile(SCRIPT, "train.py", "exec")

"""The manual's commands, and root shells to type them into."""

import contextlib
import itertools
import os
import re
import shlex
import signal
import subprocess
import sys

from harness import PATIENCE, SOURCE, SUPPORT, Job, descendants, signal_all, unique_name, wait_until
from rig import CKPT

# The start of a script that stands in for a job of the manual's.
HOLD_GPU_MEMORY = """
import ctypes

cuda = ctypes.CDLL("libcuda.so.1")
context, memory = ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(4 << 20)) == 0
"""


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)\n```$", (SOURCE / page).read_text(), re.M | re.S)


class Page(contextlib.AbstractContextManager):
    """Hands out a page's `sh` blocks in their order, and fails if the test has left one out."""

    def __init__(self, page):
        self._blocks = blocks_of(page, "sh")

    def next(self, phrase):
        block = self._blocks.pop(0)
        assert phrase in block
        return block

    def __exit__(self, failure, *_):
        assert failure or self._blocks == []


class PlainShell:
    """Ends at the first command that fails. All its output, and its jobs', goes to one log.

    It runs on the test's own host, with `programs` first on its PATH.
    """

    def __init__(self, rig, programs, variables=None, prefix=(), pass_fds=()):
        self._numbers = itertools.count()
        self.output = Job(0, rig.new_log())
        self._own = self.output.log.with_name(f"shell-{self.output.log.stem}")
        (self._own / "bin").mkdir(parents=True)
        path = os.pathsep.join(map(str, [self._own / "bin", *programs, rig.env["PATH"]]))
        with self.output.log.open("a") as log:
            self._process = subprocess.Popen(
                [*prefix, "setsid", "bash", "-e"],
                cwd=rig.root,
                env=rig.environment({"PATH": path} | (variables or {}), None),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=pass_fds,
                bufsize=0,
            )
        rig.callback(self._end)

    def _to_kill(self):
        """Restored jobs come to us as orphans, and the rig ends those."""
        return descendants(self._process.pid)

    def _end(self):
        if self._process.poll() is None:
            signal_all(self._to_kill(), signal.SIGKILL)
        self._process.communicate(timeout=PATIENCE)

    def _type(self, line):
        self._process.stdin.write(f"{line}\n".encode())

    def localize(self, text):
        return text

    def stand_in(self, name, *command):
        """From now on the program `name` runs that command. A word with a $ is expanded."""
        words = [word if "$" in word else shlex.quote(word) for word in map(str, command)]
        program = self._own / "bin" / name
        program.write_text(f"#!/bin/sh\nexec {' '.join(words)}\n")
        program.chmod(0o700)

    def text(self):
        return self.output.log.read_text(errors="replace")

    def until(self, condition, what):
        # A block may have several slow steps.
        seconds = 2 * PATIENCE
        wait_until(lambda: condition() or self._process.poll() is not None, what, seconds, 0.02)
        assert condition(), f"the shell has ended before {what}"

    def run(self, commands):
        """Returns what was printed meanwhile."""
        file = self._own / f"commands-{next(self._numbers)}"
        file.write_text(self.localize(commands) + "\n")
        before, done = self.text().rfind("\n") + 1, file.with_suffix(".done")
        self._type(f". {file} </dev/null\n: >{done}")
        self.until(done.exists, f"the end of {commands}")
        return self.text()[before:]

    def value_of(self, command):
        """What the command prints, apart from any job's output."""
        self.run(f"{{ {command}\n}} >{self._own}/value")
        return (self._own / "value").read_text().strip()

    def start(self, command):
        """For a command that keeps its terminal. `end` ends it."""
        self.run(f"{command} &\nstarted=$!")

    def end(self):
        """Sends SIGTERM, and returns the exit code."""
        return int(self.value_of("kill $started; wait $started && echo 0 || echo $?"))

    def await_text(self, phrase, times=1):
        self.until(lambda: self.text().count(phrase) >= times, repr(phrase))

    def await_more(self, word):
        """Waits for a job to print another line with that word."""
        before = len(self.output.lines(word))
        self.until(lambda: len(self.output.lines(word)) > before, f"another {word}")


class Shell(PlainShell):
    """One on a host of its own, with the ckpt of the build.

    It has only loopback, unless `network` is the path of a namespace to join. The manual's
    directories lie under the rig's root, and `spelling` may replace more.
    """

    def __init__(self, rig, network=None, spelling=None):
        self._spelling = {name: str(rig.root) + name for name in ("/nvme", "/shared", "/var/log")}
        for directory in self._spelling.values():
            os.makedirs(directory, exist_ok=True)
        self._spelling |= {"/etc/ckpt": f"{rig.root}/etc/ckpt"} | (spelling or {})
        variables = {
            "PYTHONPATH": SOURCE / "tools/python",
            "CKPT_STATE_DIR": rig.path(unique_name()),
            "CKPT_SHARE_DIR": "/run/share",
        }
        with contextlib.ExitStack() as files:
            passed = [files.enter_context(open(network)).fileno()] if network else []
            super().__init__(rig, [CKPT.parent], variables, [SUPPORT / "isolate.sh"], passed)
        for fd in passed:
            self._type(f"exec nsenter --net=/proc/self/fd/{fd} bash -e\nexec {fd}<&-")
        self.stand_in("python", sys.executable, '"$@"')

    def _to_kill(self):
        """The namespace's first process takes all the others with it."""
        return descendants(self._process.pid)[1:2]

    def localize(self, text):
        names = "|".join(map(re.escape, self._spelling))
        return re.sub(f"(?<![\\w/])({names})", lambda found: self._spelling[found[1]], text)

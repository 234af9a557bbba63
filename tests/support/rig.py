"""One test's GPU, jobs and ckpt."""

import contextlib
import fcntl
import glob
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import (
    PATIENCE,
    SOURCE,
    Job,
    children_of,
    criu_of,
    descendants,
    has_ended,
    name_of,
    process_state,
    remove_cgroup,
    script,
    signal_all,
    unique_name,
    wait_until,
)
from minio import without_aws
from network import Server

BUILD = Path(os.environ.get("CKPT_BUILD", SOURCE / "build/release")).absolute()
CKPT = BUILD / "bin/ckpt"
KERNEL = tuple(map(int, os.uname().release.split(".")[:2]))
REAL_GPU = os.environ.get("CKPT_GPU") == "real"
TRACK = [CKPT, "run", "--track", "--"]
# Of a simulated GPU: enough for a context of ckpt's, and for no second copy of the job's memory.
LITTLE_ROOM = 620 << 20
# A --peer-timeout or a --lease that a test waits out. With less, a busy host's slow step would pass
# for the silence that the test is about to cause.
BRIEF = "4s"
# Of a sample job's GPU and host memory. The usual one has weights, noise and zeros, in more chunks
# than a command has buffers. A small one halves the time of a test that is about something else.
JOB_SIZES = {"usual": ("40M", "8M"), "small": ("12M", "2M")}
FREE_BYTES = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
context, free, total = (ctypes.c_uint64() for _ in range(3))
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), int(sys.argv[1]))
cuda.cuCtxSetCurrent(context)
cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
print(free.value)
"""
DOCUMENTED_IDS = {
    word
    for page in ("monitoring", "commands")
    for word in re.findall(r"`([a-z-]+)`", (SOURCE / f"docs/{page}.md").read_text())
}


def need(program):
    """Skips a test whose server or engine is missing. In CI a skip would hide that, so it fails."""
    if not Path(program).exists():
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"needs {Path(program).name}: see tools/setup/install-deps.sh --test")


def kill_at_once(pids):
    """Returns when all have ended. None gets to react to another's death."""
    signal_all(pids, signal.SIGSTOP)
    signal_all(pids, signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, pids)), "their end")


def named(name, pids):
    return [pid for pid in pids if name_of(pid) == name]


def files_in(directory, pattern):
    """As Path.glob(), which fails if a command removes a directory meanwhile."""
    names = glob.glob(pattern, root_dir=directory, recursive=True, include_hidden=True)
    return [directory / name for name in names]


def holdings(job):
    """The number of descriptors, and of threads, of each process."""
    return [len(os.listdir(f"/proc/{pid}/{kind}")) for pid in job.pids for kind in ("fd", "task")]


def assert_holds_no_more(job, before):
    """A tracker's thread and socket outlast the command that they served by a moment."""

    def excess():
        return [now - then for now, then in zip(holdings(job), before, strict=True)]

    wait_until(lambda: max(excess()) <= 0, f"the job to give up {excess()}", 30)


class Outcome(dict):
    """ckpt's JSON object, and how the command ended."""

    def __init__(self, process, stdout, stderr):
        super().__init__(json.loads(stdout) if stdout.strip() else {})
        self.code = process.returncode
        self.stderr = stderr
        self.ids = [self["error"].get("id")] if "error" in self else []
        self.ids += [one.get("id") for one in self.get("blockers", []) + self.get("warnings", [])]

    def says(self, *phrases):
        assert self["error"]["remedy"]
        for phrase in phrases:
            assert phrase in self.stderr
        return self


class Rig(contextlib.ExitStack):
    def __init__(self, root, state, job_size="usual"):
        super().__init__()
        self._job_size = JOB_SIZES[job_size]
        self.root = root
        self.state = state
        self.gpu = root / "gpu"
        self.gpu.mkdir()
        self.spool = Path(tempfile.mkdtemp(dir="/dev/shm", prefix="ckpt-test-"))
        self.callback(shutil.rmtree, self.spool)
        self.callback(shutil.rmtree, root, ignore_errors=True)
        self.callback(self.clear_leftovers, set(children_of(os.getpid())))
        self.env = without_aws(dict(os.environ)) | {
            "CKPT_STATE_DIR": str(state),
            "SIM_GPU_DIR": str(self.gpu),
        }
        self.env["CKPT_CACHE_DIR"] = str(root / "cache")
        if not REAL_GPU:
            self.env["LD_LIBRARY_PATH"] = str(BUILD / "sim")

    def put_gpu_in_ram(self):
        """Before any use of it. Filling its memory is then five times cheaper than on a disk, but
        that memory counts as the job's own, and so misleads a save about the job's size."""
        mount = ["mount", "-t", "tmpfs", "-o", "huge=within_size,mode=755", "tmpfs", self.gpu]
        if subprocess.call(mount, stderr=subprocess.DEVNULL) == 0:
            self.callback(subprocess.run, ["umount", "--lazy", self.gpu], check=True)

    def path(self, name="snap"):
        return self.root / name

    def set(self, control, value=1):
        """See tests/sim/sim_gpu.h."""
        (self.gpu / control).write_text(f"{value}\n")

    @contextlib.contextmanager
    def driver_held_in(self, call):
        """Within this, no such call or kernel launch gets to its end."""
        self.set(f"hold-{call}")
        try:
            yield
        finally:
            (self.gpu / f"hold-{call}").unlink()

    def leave_free(self, size, gpus=1):
        """As if other programs had taken the rest of each GPU, but for the room of one context."""
        for gpu in range(gpus):
            query = [sys.executable, "-c", FREE_BYTES, str(gpu)]
            free = int(subprocess.check_output(query, env=self.env))
            control = self.gpu / ("occupied" + f"-{gpu}" * bool(gpu))
            self.set(control.name, int(control.exists() and control.read_text()) + free - size)

    def driver_calls(self):
        calls = self.gpu / "calls"
        return calls.read_text().split() if calls.exists() else []

    def gpus_in_use(self):
        """The simulated GPUs that have some memory from cuMemCreate, which is a locked file."""
        found = set()
        for path in self.gpu.glob("dev/nvidia-mapped-*"):
            # The driver removes the file with the memory.
            with contextlib.suppress(FileNotFoundError), path.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    found.add(int(path.name.split("-")[2]))
        return found

    def new_log(self):
        log = self.path(f"job-{len(list(self.root.glob('job-*')))}.log")
        log.touch()
        return log

    def start(self, command, ready=1, **popen):
        job = Job(command, self.new_log(), **{"env": self.env} | popen)
        self.callback(job.end)
        return job.wait_ready(ready, 400 if REAL_GPU else 90)

    def sample_command(self, gpu=None, host=None, children=0, managed=0):
        gpu = self._job_size[0] if gpu is None else gpu
        host = self._job_size[1] if host is None else host
        options = {"gpu-mem": gpu, "host-mem": host, "children": children, "managed": managed}
        return [BUILD / "bin/sample_job", *(x for k, v in options.items() for x in (f"--{k}", v))]

    def job(self, tracked=False, **options):
        command = [*TRACK * tracked, *self.sample_command(**options)]
        job = self.start(command, ready=1 + options.get("children", 0))
        assert options.get("gpu") == 0 or ["on", "the", "GPU"] in [
            r[2:] for r in job.lines("ready")
        ]
        return job

    def python(self, *arguments, ready=1, prefix=()):
        """See jobs.py."""
        return self.start([*prefix, *script("jobs", *arguments)], ready=ready)

    def holding(self, *arguments):
        """See state_jobs.py."""
        return self.start(script("state_jobs", *arguments))

    def wrap_criu(self, prelude):
        """Flags for a CRIU that first runs the Bash `prelude`, which may change its arguments."""
        program = self.path("criu")
        program.write_text(f'#!/bin/bash\n{prelude}\nexec {criu_of(BUILD)} "$@"\n')
        program.chmod(0o755)
        return ["--criu", program]

    def criu_after(self, condition):
        """Flags for a CRIU that restores once the Bash `condition` holds, or a minute later."""
        wait = f"for _ in {{1..1200}}; do {condition} && break; sleep 0.05; done"
        return self.wrap_criu(f"[[ $1 != restore ]] || {wait}")

    def ranks(self, count, *ways, prefix=TRACK):
        """See ranks.py."""
        return self.start([*prefix, *script("ranks", count, *ways)], ready=count)

    def adopt(self, pid, log, processes=1):
        job = Job(pid, log)
        job.pids = descendants(pid)[:processes]
        self.callback(job.end)
        return job

    def restore_copy(self, job, *arguments, processes=None, **options):
        """Restores under whatever PIDs, with a log of its own."""
        log = self.new_log()
        outcome = self.restore("--stdout", log, "--stderr", log, *arguments, **options)
        return self.adopt(outcome["pid"], log, processes or len(job.pids))

    def environment(self, env, fault):
        """See tests/support/faults.cpp for `fault`."""
        environment = self.env | (env or {})
        if fault is not None:
            log = self.path("faults.log")
            for stale in self.root.glob("faults.log*"):
                stale.unlink()
            environment |= {"LD_PRELOAD": BUILD / "lib/libfaults.so", "FAULT_LOG": log} | fault
        return {name: str(value) for name, value in environment.items()}

    def serve(self, *arguments, host="127.0.0.1", directory=None, prefix=(), env=None, fault=None):
        """A server as on another node, with its own journals. From now on commands have its key."""
        if "CKPT_KEY_FILE" not in self.env:
            self.ckpt("keygen", self.path("key"))
            self.env["CKPT_KEY_FILE"] = self.path("key")
        node = Path(tempfile.mkdtemp(dir=self.root, prefix="node-"))
        env = self.environment({"CKPT_STATE_DIR": node / "state"} | (env or {}), fault)
        spool = Path(tempfile.mkdtemp(dir="/dev/shm", prefix="ckpt-test-"))
        self.callback(shutil.rmtree, spool)
        command = [*prefix, CKPT, "serve", "--spool", spool, *arguments]
        server = Server(command, directory or node / "store", node / "log", host, env=env)
        server.env, server.spool = env, spool
        self.callback(server.stop, signal.SIGKILL)
        return server

    def spawn(self, *arguments, env=None, fault=None, prefix=(), spool=True, **popen):
        spool = [] if "--spool" in arguments or not spool else ["--spool", self.spool]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [str(word) for word in (*prefix, CKPT, *arguments, *spool)],
            env=self.environment(env, fault),
            text=True,
            errors="replace",
            **pipes | popen,
        )

    def ckpt(self, *arguments, code=0, **options):
        """Runs a command with --json. `code` is the exit code to expect, or None for any."""
        process = self.spawn(*arguments, "--json", **options)
        try:
            outcome = Outcome(process, *process.communicate(timeout=2 * PATIENCE))
        finally:
            process.kill()
        # The last release gives none.
        assert set(outcome.ids) <= DOCUMENTED_IDS - {"internal"} | {None}, outcome.stderr
        if code is not None:
            assert outcome.code == code, f"exit {outcome.code}: {outcome.stderr}"
            assert outcome["ok"] == (code == 0)
        return outcome

    def watched_calls(self):
        return [line.split() for line in self.path("faults.log").read_text().splitlines()]

    def save(self, job, *arguments, to=None, **options):
        return self.ckpt("save", "--pid", job.pid, "--to", to or self.path(), *arguments, **options)

    def stop(self, job, *arguments, **options):
        job.note_tree()
        outcome = self.save(job, "--stop", *arguments, **options)
        assert not job.alive()
        job.reap()
        return outcome

    def restore(self, *arguments, source=None, **options):
        return self.ckpt("restore", "--from", source or self.path(), *arguments, **options)

    def restore_once_filled(self, *arguments, gpus=1, **options):
        """Holds CRIU back until each early fill has ended. Returns the restore's verbose log."""
        said = self.path("said")
        criu = self.criu_after(f"(($(grep -c ' early' {said}) >= {gpus}))")
        with said.open("w") as log:
            self.restore("--verbose", *criu, *arguments, stderr=log, **options)
        return said.read_text()

    def strays(self):
        """Our children besides jobs: ckpt's orphans come to us."""
        found = []
        for pid in children_of(os.getpid()):
            with contextlib.suppress(OSError):
                name = name_of(pid)
                if name in ("", "sample_job", "busy_job", "python3", "python"):
                    continue
                if process_state(pid) == "Z" and os.waitpid(pid, os.WNOHANG)[0]:
                    continue
                found.append(name)
        return found

    def records(self):
        """The journals and locks in the state directory."""
        return [path for path in self.state.iterdir() if not path.name.startswith("self-test")]

    def clear_leftovers(self, earlier_children):
        """No process or journal of this test, whether it has passed or not, meets the next."""

        def has_ended_all():
            # Those further down come to us as their parents end.
            children = set(children_of(os.getpid())) - earlier_children
            signal_all([pid for child in children for pid in descendants(child)], signal.SIGKILL)
            for child in children:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child, os.WNOHANG)
            return not children

        wait_until(has_ended_all, "the test's leftovers to end")
        for path in self.records():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def assert_tidy(self, job=None):
        """No process, journal, lock, spool, ring or half-made snapshot is left."""
        wait_until(lambda: not self.strays(), f"{self.strays()} to end", 30)
        assert self.records() == []
        assert list(self.spool.iterdir()) == []
        assert list(self.root.rglob(".ckpt-partial-*")) == []
        for pid in job.pids if job else []:
            assert "ckpt-ring" not in Path(f"/proc/{pid}/maps").read_text()

    def assert_unharmed(self, job):
        job.check()
        self.assert_tidy(job)

    def limit_memory(self, limit):
        """A command prefix that runs the rest in a new cgroup."""
        for parent, control in (("memory", "memory.limit_in_bytes"), ("", "memory.max")):
            group = Path("/sys/fs/cgroup", parent, unique_name())
            with contextlib.suppress(OSError):
                group.mkdir()
                self.callback(remove_cgroup, group)
                with (group / control).open("r+") as file:
                    file.write(str(limit))
                self.memory_limit = group / control
                return ["sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "-"]
        return pytest.skip("cannot create a memory cgroup")

    def leave_headroom(self, headroom):
        """Sets the limit of that cgroup to what it cannot give back, and `headroom`."""
        lines = self.memory_limit.with_name("memory.stat").read_text().splitlines()
        stat = {name: int(value) for name, value in map(str.split, lines)}
        used = stat["shmem"] + stat.get("rss", stat.get("anon"))
        self.memory_limit.write_text(str(used + headroom))


def taken_early(log):
    """The MiB that each process has got from filled blocks, by the `log` of a verbose restore."""
    found = re.findall(r"took ([\d.]+) (B|MiB|GiB) that was filled early", log)
    return [float(size) * (1024 if unit == "GiB" else 1) for size, unit in found]


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


def biggest_pack(snapshot):
    return max(snapshot.glob("*.pack"), key=lambda pack: pack.stat().st_size)

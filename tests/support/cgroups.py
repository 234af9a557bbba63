"""A cgroup for ckpt alone, as a service manager would make and stop it."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from harness import remove_cgroup, unique_name, wait_until

TOP = Path("/sys/fs/cgroup")


def hierarchy(version):
    """Where one of that version is mounted. systemd, Slurm and Kubernetes each use another."""
    names = ("pids", "systemd", "freezer") if version == 1 else (".", "unified")
    marker = "tasks" if version == 1 else "cgroup.controllers"
    found = [TOP / name for name in names if (TOP / name / marker).exists()]
    return found[0] if found else pytest.skip(f"needs cgroups of version {version}")


def after(rig, script):
    """A prefix for commands that share a mount namespace, in which `script` has run."""
    keeper = rig.start(
        ["unshare", "--mount", "sh", "-c", f"{script} && echo $$ ready && exec sleep 600"]
    )
    return ["nsenter", "--target", keeper.pid, "--mount"]


def without_cgroups(rig):
    return after(rig, f"mount -t tmpfs none {TOP}")


class Unit:
    def __init__(self, rig, version):
        self.directory = hierarchy(version) / unique_name()
        self.directory.mkdir()
        rig.callback(self.remove)
        rig.callback(self.wait_until_empty)
        self.prefix = ["sh", "-c", f'echo $$ >{self.directory}/cgroup.procs && exec "$@"', "-"]

    def remove(self):
        """With the cgroups that its members have made in it."""
        for directory, _, _ in os.walk(self.directory, topdown=False):
            remove_cgroup(Path(directory))

    def members(self):
        return [int(pid) for pid in (self.directory / "cgroup.procs").read_text().split()]

    def signal(self, number):
        """As systemd does: each process once, until there is no new one, and then SIGCONT."""
        done = set()
        while fresh := set(self.members()) - done:
            for pid in sorted(fresh):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
                    os.kill(pid, signal.SIGCONT)
            done |= fresh
        return bool(done)

    def wait_until_empty(self):
        wait_until(lambda: not self.members(), "an empty cgroup", 60)

"""Jobs of tenant_job.py on a GPU that they share, and their arbiter."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

from harness import process_state, script, wait_until
from rig import CKPT, REAL_GPU, TRACK

MIB = 1 << 20
NOBODY = 65534


def as_user(uid):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--inh-caps=-all"]


def request(job, *words):
    with socket.create_connection(("127.0.0.1", int(job.lines("port")[0][2])), 120) as server:
        server.sendall(" ".join(map(str, words)).encode())
        return server.recv(256).decode()


def arbiters_of(directory):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"CKPT_ARBITER_OF={directory}\0".encode() in (process / "environ").read_bytes():
                found.append(int(process.name))
    return found


class Card:
    """A GPU with room for the contexts of a few jobs, and `room` MiB besides."""

    def __init__(self, rig, room=256):
        self.rig = rig
        self.directory = rig.path("share")
        rig.env |= {
            "CKPT_SHARE_DIR": str(self.directory),
            "CKPT_ARBITER": str(rig.path("host/socket")),
        }
        rig.callback(self.kill_arbiter)
        self.room = room
        if not REAL_GPU:
            rig.set("total", (room + 128) * MIB)

    def start(self, size, *options, steps=0, kind="driver", prefix=(), **popen):
        command = [*prefix, CKPT, "run", "--share", *options, "--"]
        return self.rig.start([*command, *script("tenant_job", kind, size, steps)], **popen)

    def tracked(self, size, steps=0, kind="driver"):
        return self.rig.start([*TRACK, *script("tenant_job", kind, size, steps)])

    def status(self, job):
        return self.rig.ckpt("status", "--pid", job.pid)

    def parked(self, job):
        """In MiB."""
        return sum(process["parked_bytes"] for process in self.status(job)["processes"]) // MIB

    def wakes(self, job):
        return self.status(job)["processes"][0]["wakes"]

    def wait_for(self, job, state):
        wait_until(lambda: self.status(job)["state"] == state, f"a job that is {state}")

    def kill_arbiter(self):
        """The one that this test's jobs have started."""
        for pid in arbiters_of(self.rig.env["CKPT_SHARE_DIR"]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            wait_until(lambda pid=pid: process_state(pid) in ("", "Z"), "the arbiter's end")
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def host_arbiter(self, *arguments):
        arbiter = self.rig.spawn("arbiter", *arguments, stderr=subprocess.DEVNULL)
        self.rig.callback(arbiter.wait)
        self.rig.callback(arbiter.kill)
        wait_until(self.rig.path("host/socket").exists, "the arbiter")
        return arbiter

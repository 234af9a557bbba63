"""A running job on several nodes, each of which is a network namespace."""

import os
import signal
import subprocess
import sys

from harness import script, wait_until
from supervision import PREEMPTED, Run

# Asks nftables for its tables, and prints how many there are.
COUNT_TABLES = """
import socket, struct
netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)
netlink.send(struct.pack("IHHII4x", 20, 10 << 8 | 1, 0x301, 0, 0))
print(netlink.recv(65536).count(b"ckpt-"))
"""


def mesh(*options):
    return lambda rank, _nodes: script("mesh_job", rank, *options)


def firewall_tables(node):
    return int(subprocess.check_output([*node.prefix, sys.executable, "-IS", "-c", COUNT_TABLES]))


def start_node(rig, to, nodes, rank, *options, command=None, env=None):
    place = ["--nodes", len(nodes), "--node-rank", rank, "--node-address", nodes[rank].address]
    words = (command or mesh())(rank, nodes)
    env = (env or {}) | {"MESH": " ".join(node.address for node in nodes)}
    return Run(rig, to, *place, *options, command=words, prefix=nodes[rank].prefix, env=env)


class Group:
    """`env` gives the variables of each rank."""

    def __init__(self, rig, to, nodes, *options, command=None, env=lambda _rank: None):
        self.nodes = nodes
        self.runs = [
            start_node(rig, to, nodes, rank, *options, command=command, env=env(rank))
            for rank in range(len(nodes))
        ]
        self.leader = self.runs[0]

    def __getitem__(self, rank):
        return self.runs[rank]

    def go_on(self, steps=2):
        wanted = [len(run.steps()) + steps for run in self.runs]
        if not all(run.steps() for run in self.runs):
            # While the nodes connect, any number of saves may fail.
            for run in self.runs:
                run.await_steps(1)
            self.forgive()
        for run, count in zip(self.runs, wanted, strict=True):
            run.until(lambda r=run, c=count: len(r.steps()) >= c and r.has_begun(), "steps")
        return self

    def await_saves(self, count=1):
        self.leader.await_saves(count)
        name = self.leader.saves()[-1][-11:]
        for run in self.runs:
            run.until(lambda r=run: any(one.endswith(name) for one in r.saves()), name)
        return self

    def forgive(self):
        for run in self.runs:
            run.forgive()
        return self

    def origins(self):
        """The numbers of the snapshots that the nodes were continued from."""
        return {int(run.origin()[-6:]) for run in self.runs}

    def ends(self, code, *phrases):
        for run in self.runs:
            run.ends(code, *phrases)
        return self

    def notice(self, rank=0):
        os.kill(self[rank].process.pid, signal.SIGTERM)
        return self.ends(PREEMPTED)

    def lose(self, rank):
        """The others end by themselves."""
        self[rank].kill()
        for run in self.runs:
            if run is not self[rank]:
                run.ends(PREEMPTED, f"node {rank} ({self.nodes[rank].address}) is lost")
        return self

    def assert_no_firewall(self):
        wait_until(lambda: not any(map(firewall_tables, self.nodes)), "the tables to go")


class Trap:
    """Holds a node's worker just before it sends a chosen message. See faults.cpp."""

    def __init__(self, rig, rank):
        self._file = rig.path(f"trap-{rank}")
        self._caught = self._file.with_suffix(".caught")
        self.env = rig.environment(None, {"FAULT_MEMO": self._file})

    def set(self, step):
        self.release()
        self._file.with_suffix(".new").write_text(step)
        self._file.with_suffix(".new").rename(self._file)

    def release(self):
        self._caught.unlink(missing_ok=True)

    def worker(self, group):
        def has_caught():
            return self._caught.exists() and self._caught.read_text().endswith("\n")

        group.leader.until(has_caught, "a catch")
        return int(self._caught.read_text())

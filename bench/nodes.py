"""Times the stall of a job on several nodes, beside that of its slowest node alone.

The nodes are network namespaces of this host, so they share its cores, and the series is in a
directory on the disk. Node 0 has the job's memory, and the others have next to none. None uses the
GPU. A stall is what the job's own clock sees: a long step, less its usual one.
"""

import itertools
import os
import signal
import statistics
import time
from functools import partial

from benchmark import Benchmark, json_lines
from harness import script, wait_until
from network import Switch
from plan import Needs, alone


def time_rounds(bench: Benchmark, count: int) -> None:
    switch = bench.enter_context(Switch())
    nodes = [switch.add_node() for _ in range(count)]
    os.environ["MESH"] = " ".join(node.address for node in nodes)
    common = ["--track", "--to", str(bench.disk / "series"), "--every", "3s", "--json"]
    mebibytes = 16 if bench.is_simulated else 1000
    runs = []
    for rank, node in enumerate(nodes):
        place = [f"--nodes={count}", f"--node-rank={rank}", f"--node-address={node.address}"]
        job = script("mesh_job", rank, "--mem", 0 if rank else mebibytes)
        runs.append(bench.start([*node.prefix, *bench.under_run(common + place, job)]))

    def wait_for_saves(total: int) -> None:
        def is_done() -> bool:
            # A few saves may fail while the nodes start.
            if not runs[0].alive() or runs[0].log.read_text().count('{"ok":false') > 5:
                raise RuntimeError("the nodes cannot be saved")
            return len(json_lines(runs[0])) >= total

        wait_until(is_done, "the rounds", 600, 0.2)

    # These have no parent with the job's memory, and so are left out.
    early = len(json_lines(runs[0].wait_ready())) + 2
    wait_for_saves(early)
    first = len(runs[0].lines("step"))
    rounds = len(bench.runs)
    wait_for_saves(early + rounds)
    time.sleep(0.5)
    times = [float(step[4]) for step in runs[0].lines("step")[first:]]
    steps = sorted(end - start for start, end in itertools.pairwise(times))
    bench.samples["stall"] = [step - statistics.median(steps) for step in steps[-rounds:]]
    # Whoever waits least is the slowest, and waits for little but the messages.
    for saves in list(zip(*map(json_lines, runs), strict=False))[early:]:
        bench.samples["meeting"].append(min(save["phases"].get("meet", 0) for save in saves))
        bench.samples["pause"].append(saves[0]["paused_seconds"])
    os.kill(runs[0].pid, signal.SIGTERM)
    wait_until(lambda: not any(run.alive() for run in runs), "their end", 300, 0.1)


NEEDS = Needs(ram=8, disk=4, programs=("ip", "nsenter"))
WORKLOADS = [
    alone(str(count), partial(time_rounds, count=count), seconds, NEEDS)
    for count, seconds in ((1, 22), (2, 22), (32, 35))
]

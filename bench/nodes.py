"""Times the stall of a job on several nodes, beside that of its slowest node alone.

Run it as root. The nodes are network namespaces of this host, so they share its cores, and the
series is in a directory on the disk. Node 0 has the job's memory, and the others have next to none.
A stall is what the job's own clock sees: a long step, less its usual one.
"""

import itertools
import json
import os
import signal
import statistics
import time

from benchmark import Benchmark, Result, heading, make_parser, row
from harness import Job, script, unique_name, wait_until
from network import Switch

ALONE = "alone"


def saves_of(run: Job) -> list[Result]:
    lines = run.log.read_text().split("\n")[:-1]
    return [json.loads(line) for line in lines if line.startswith('{"ok":true')]


class Groups(Benchmark):
    def time_rounds(self, name: str, count: int) -> None:
        with Switch() as switch:
            nodes = [switch.add_node() for _ in range(count)]
            os.environ["MESH"] = " ".join(node.address for node in nodes)
            common = ["--track", "--to", str(self.disk / unique_name()), "--every", "3s", "--json"]
            runs = []
            for rank, node in enumerate(nodes):
                place = [
                    f"--nodes={count}",
                    f"--node-rank={rank}",
                    f"--node-address={node.address}",
                ]
                job = script("mesh_job", rank, "--mem", 0 if rank else self.options.mem)
                runs.append(self.start([*node.prefix, *self.under_run(common + place, job)]))
            # These have no parent with the job's memory, and so are left out.
            early = len(saves_of(runs[0].wait_ready())) + 2
            wait_until(lambda: len(saves_of(runs[0])) >= early, "the first rounds", 300, 0.1)
            first = len(runs[0].lines("step"))
            rounds = len(self.runs)
            wait_until(lambda: len(saves_of(runs[0])) >= early + rounds, "the rounds", 600, 0.2)
            time.sleep(0.5)
            times = [float(step[4]) for step in runs[0].lines("step")[first:]]
            steps = sorted(end - start for start, end in itertools.pairwise(times))
            self.samples[name] = [step - statistics.median(steps) for step in steps[-rounds:]]
            # Whoever waits least is the slowest, and waits for little but the messages.
            for saves in list(zip(*map(saves_of, runs), strict=False))[early:]:
                meeting = min(save["phases"].get("meet", 0) for save in saves)
                self.samples[f"{name} meeting"].append(meeting)
                self.samples[f"{name} pause"].append(saves[0]["paused_seconds"])
            os.kill(runs[0].pid, signal.SIGTERM)
            wait_until(lambda: not any(run.alive() for run in runs), "their end", 300, 0.1)
            self.end_jobs()


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[2, 4, 32])
    parser.add_argument("--mem", type=int, default=2000, metavar="MIB", help="of node 0")
    with Groups(parser.parse_args()) as bench:
        bench.time_rounds(ALONE, 1)
        for count in bench.options.nodes:
            bench.time_rounds(str(count), count)
    heading("Nodes", "Stall of node 0 alone", "Stall of the group", "Ratio", "Pause", "Meeting")
    for name in map(str, bench.options.nodes):
        ratio = f"{bench.median(name) / bench.median(ALONE):.2f}"
        parts = [bench.cell(f"{name} {part}") for part in ("pause", "meeting")]
        row(name, bench.cell(ALONE), bench.cell(name), ratio, *parts)


if __name__ == "__main__":
    main()

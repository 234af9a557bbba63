"""What the tracker costs a running job. See tests/support/bypass_job.py for the method."""

import json
import subprocess

from benchmark import Benchmark
from harness import script
from plan import Needs, alone


def take_turns(bench: Benchmark) -> None:
    pairs = json.loads(subprocess.check_output(bench.under_run(["--track"], script("bypass_job"))))
    changes = sorted(100 * (pair["bypassed"] / pair["tracked"] - 1) for pair in pairs)
    bench.samples["all"] = changes
    # The ranks that hold the true median 19 times in 20, whatever the distribution.
    middle, reach = len(changes) // 2, round(len(changes) ** 0.5)
    bench.samples["change"] = changes[middle - reach : middle + reach + 1]


# The job has no small form, so a simulation needs the real driver's tools too.
NEEDS = Needs(gpu=24, modules=("torch", "transformers"), programs=["nvidia-smi"])
WORKLOADS = [alone("cost", take_turns, 40, NEEDS)]

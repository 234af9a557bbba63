"""Promise: what gVisor's kernel lacks keeps no job from being suspended, or from its tracker.

The fault library stands in for the sandbox.
"""

import pytest

from harness import script
from rig import TRACK

SANDBOX = {"FAULT_DENY": "gvisor"}


@pytest.mark.simulated
def test_a_job_is_run_suspended_and_resumed_with_the_device_engine(rig):
    # Its child has threads, and is the process with the GPU.
    shell = ["sh", "-c", '"$@"; exit', "-"]
    command = [*TRACK, *shell, *script("jobs", "on_gpus", 0)]
    job = rig.start(command, env=rig.environment(None, SANDBOX))

    def ckpt(verb, *words, **options):
        return rig.ckpt(verb, "--pid", job.pid, *words, fault=SANDBOX, **options)

    assert ckpt("suspend")["engine"] == "device"
    status = ckpt("status")
    assert status["state"] == "suspended"
    assert [one["state"] for one in status["processes"]] == ["no-cuda", "checkpointed"]
    ckpt("resume")
    ckpt("save", "--to", rig.path(), code=3).says("runsc checkpoint")
    rig.adopt(status["processes"][1]["pid"], job.log).check()

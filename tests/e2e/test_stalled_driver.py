"""Promise: none of a job's code runs before all of its GPU state has passed its check."""

import pytest

from rig import flip

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("is_damaged", [False, True], ids=["whole", "damaged"])
def test_threads_that_the_driver_waits_for_run_only_after_the_check(rig, is_damaged):
    trace = rig.path("trace")
    job = rig.python("holding_a_drivers_lock", trace, 400 if is_damaged else 3)
    rig.stop(job, "--compress", "never")
    if is_damaged:
        # The GPU's last chunks lie beyond what is read ahead for a driver that takes none.
        for pack in rig.path().glob("*.pack"):
            if (offset := pack.read_bytes().find(b"the last bytes on the GPU" * 100)) >= 0:
                flip(pack, offset)
    trace.touch()
    rig.restore("--host-mem", "32M", code=4 if is_damaged else 0)
    assert trace.read_text() == ("" if is_damaged else "ran")
    if not is_damaged:
        job.check()

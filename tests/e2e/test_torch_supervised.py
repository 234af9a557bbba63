"""A trainer under `ckpt run --to`, on one node after another. It uses the GPU if there is one."""

import contextlib
import importlib.util
import os
import random
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

from harness import descendants, script, wait_until, wait_until_at_rest
from rig import BUILD, CKPT, SOURCE, Rig, need
from supervision import PREEMPTED, Run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

TRAINER = script("training_jobs", "to_the_end")
TRANSFORMERS = SOURCE / ".deps/transformers"
# The source and the build may be in /tmp themselves.
NEW_NODE = f"""
set -e
hostname "$0"
exec 8<'{SOURCE}' 9<'{BUILD}'
for empty in /tmp /dev/shm; do mount -t tmpfs tmpfs $empty; done
keep() {{ [ -d "$2" ] || {{ mkdir -p "$2"; mount -c --rbind /proc/self/fd/$1 "$2"; }}; }}
keep 8 '{SOURCE}'
keep 9 '{BUILD}'
exec 8<&- 9<&-
"$@"; exit"""


@pytest.fixture
def rig(state_directory):
    """Outside /tmp, which each node has for itself."""
    with Rig(Path(tempfile.mkdtemp(dir="/var/tmp")), state_directory) as made:
        yield made


def find(run, is_wanted):
    for pid in descendants(run.process.pid):
        with contextlib.suppress(OSError):
            if is_wanted(Path(f"/proc/{pid}/cmdline").read_text().split("\0")[:-1]):
                return pid
    raise AssertionError(run.errors)


@pytest.mark.long
def test_five_notices_and_five_kills_leave_the_losses_of_an_uninterrupted_run(rig, minio):
    if not importlib.util.find_spec("transformers"):
        need(TRANSFORMERS)
        rig.env["PYTHONPATH"] = str(TRANSFORMERS)
    rig.env |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(rig.path("hub"))}
    seed = int(os.environ.get("CKPT_SEED", random.getrandbits(32)))
    print(f"CKPT_SEED={seed}")
    chance = random.Random(seed)
    (home := rig.path("home")).mkdir()
    rig.ckpt("keygen", home / "key")
    minio.make_bucket(bucket := f"fleet-{seed}")
    env = minio.env | {"CKPT_ENCRYPT_KEY": home / "key", "CKPT_STATE_DIR": "/tmp/state"}
    options = ["--track", "--every", "700ms", "--files", "out", "--lease", "2s"]

    def start(node):
        shutil.rmtree(home / "out", ignore_errors=True)
        prefix = ["unshare", "--uts", "--pid", "--kill-child", "--mount-proc"]
        prefix += ["sh", "-c", NEW_NODE, f"node-{node}"]
        to = f"s3://{bucket}/run1"
        return Run(rig, to, *options, command=TRAINER, prefix=prefix, env=env, cwd=home).go_on()

    uninterrupted = rig.start(TRAINER, ready=0, cwd=rig.root)
    fates = ["notice"] * 5 + ["job killed"] * 2 + ["node lost"] * 3
    chance.shuffle(fates)
    for node, fate in enumerate(fates):
        run = start(node)
        assert bool(run.origin()) == (node > 0)
        if node == 0:
            run.await_saves()
        time.sleep(2 * chance.random())
        if fate == "notice":
            os.kill(find(run, lambda words: words[:1] == [str(CKPT)]), signal.SIGTERM)
            run.ends(PREEMPTED)
        elif fate == "job killed":
            os.kill(find(run, lambda words: words == TRAINER), signal.SIGKILL)
            run.ends(128 + signal.SIGKILL)
        else:
            processes = descendants(run.process.pid)
            run.kill()
            wait_until(lambda: not Path(f"/proc/{processes[2]}").exists(), "the node to go")  # noqa: B023
            # A renewal that the store has yet to write would be a sign of life.
            wait_until_at_rest(minio.process.pid)
    last = start("last")
    (home / "enough").touch()
    last.ends(0)

    losses = (home / "out/losses").read_text()
    expected = rig.path("out/losses")
    wait_until(lambda: expected.stat().st_size >= len(losses) or not uninterrupted.alive(), "it")
    assert losses.count("\n") == last.steps()[-1] > 20
    assert expected.read_text().startswith(losses)

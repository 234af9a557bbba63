"""Crash protection by a series, replicas and Jupyter, as the manual has them."""

import contextlib
import importlib.util
import json
import os
import random
import re
import shlex
import signal
import sqlite3
import struct
import subprocess
import sys
import tempfile
import time

import pytest

from harness import script, wait_until
from rig import CKPT, REAL_GPU, SOURCE

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

# Where tools/setup/install-deps.sh puts TensorBoard.
LIBRARIES = SOURCE / ".deps/python"
sys.path.append(str(LIBRARIES))

KILLS = 10
INTERVAL = 0.5


def start(rig, *arguments, wait=True):
    # Not under the rig's root, whose name is too long for a socket's path.
    temporary = rig.enter_context(tempfile.TemporaryDirectory(prefix="ckpt-test-"))
    path = [str(SOURCE / "tools/python"), *sys.path]
    env = rig.environment({"PYTHONPATH": os.pathsep.join(path), "TMPDIR": temporary}, None)
    command = script("everyday_jobs", *arguments)
    return rig.start(command, ready=int(wait), env=env)


def objects_in(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def protect_and_kill(rig, job, run, *, after_a_snapshot, save_seconds):
    """Starts the series, and kills the job at any moment of its cycle. Returns its good saves."""
    results = rig.path("results")
    options = ["--every", f"{INTERVAL}s", "--files", run, "--json"]
    with results.open("w") as stdout, rig.new_log().open("w") as stderr:
        arguments = ["save", "--pid", job.pid, "--to", rig.path("series"), *options]
        series = rig.spawn(*arguments, stdout=stdout, stderr=stderr)
    rig.callback(series.kill)

    def saves():
        return [result for result in objects_in(results) if result["ok"] and "id" in result]

    if after_a_snapshot:
        wait_until(lambda: saves() or series.poll() is not None, "a snapshot", 60)
        save_seconds = saves()[0]["seconds"]
    time.sleep(random.uniform(0, INTERVAL + save_seconds))
    assert job.alive() and series.poll() is None
    os.killpg(job.pid, signal.SIGKILL)
    # A job that dies before the series has found it is refused.
    assert series.wait(60) in ((0,) if objects_in(results)[1:] or after_a_snapshot else (0, 3))
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-job.pid, 0)
    job.reap()
    # Its PID is about to be another's.
    job.pids = []
    return saves()


def board_of(run):
    from tensorboard.compat.proto.event_pb2 import Event

    (log,) = (run / "board").iterdir()
    data, offset, points = log.read_bytes(), 0, []
    while offset < len(data):
        (size,) = struct.unpack_from("<Q", data, offset)
        event = Event.FromString(data[offset + 12 : offset + 12 + size])
        points += [(event.step, value.simple_value) for value in event.summary.value]
        offset += 12 + size + 4
    return points


def outputs_of(run):
    outputs = {name: (run / name).read_bytes() for name in ("weights", "losses.csv")}
    outputs["names"] = sorted(path.name for path in run.glob("[!.]*"))
    outputs["board"] = board_of(run)
    for path in run.glob("*.db"):
        with contextlib.closing(sqlite3.connect(path)) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            outputs[path.name] = database.execute("SELECT * FROM steps").fetchall()
    return outputs


@needs_torch
@pytest.mark.long
def test_training_that_is_killed_ten_times_ends_as_if_it_never_was(rig, record_property):
    pytest.importorskip("tensorboard")
    run, plain_run, limit, plain_limit = map(rig.path, ("run", "plain", "limit", "plain-limit"))
    # The uninterrupted run waits at this, until it is known how far the other has got.
    os.mkfifo(plain_limit)
    plain = start(rig, "train", plain_run, plain_limit, 0, wait=False)
    # The uninterrupted run has to repeat every step that this one takes between the kills.
    job = start(rig, "train", run, limit, 0.02)
    assert job.lines("ready")[0][3] == "cuda" or not REAL_GPU

    saves, moved_aside = [], []
    for kill in range(KILLS):
        seconds = saves[-1]["seconds"] if saves else 0
        saves += protect_and_kill(
            rig, job, run, after_a_snapshot=kill % 2 == 0, save_seconds=seconds
        )
        restored = rig.restore("--restore-files", source=rig.path("series"))
        assert restored["location"] >= saves[-1]["location"]
        assert restored.get("passed_over", []) == []
        moved_aside += restored.get("moved_aside", [])
        job = rig.adopt(restored["pid"], job.log)
    assert moved_aside
    assert all(os.path.lexists(file["to"]) for file in moved_aside)

    last_epoch = str(int(job.lines("step")[-1][2]) + 3)
    rig.path("new-limit").write_text(last_epoch)
    rig.path("new-limit").rename(limit)
    assert plain.alive()
    plain_limit.write_text(last_epoch)
    wait_until(lambda: not job.alive() and not plain.alive(), "the last epoch", 120)
    assert job.lines("done") and plain.lines("done")
    outputs, expected = outputs_of(run), outputs_of(plain_run)
    assert len(expected["board"]) == len(expected["wal.db"]) == 64 * int(last_epoch)
    assert [name for name in expected if outputs[name] != expected[name]] == []
    record_property("snapshots", len(saves))
    record_property("longest pause, seconds:", max(save["paused_seconds"] for save in saves))


ASK = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=30)
connection.request("GET", "/")
print(connection.getresponse().read().decode())
"""


@needs_torch
def test_three_clones_of_a_server_have_their_own_identities_and_samples(rig):
    job = start(rig, "serve")
    ask = [sys.executable, "-c", ASK, job.lines("ready")[0][2]]

    def answer_of(server):
        return json.loads(subprocess.check_output(["nsenter", "-n", "-t", str(server.pid), *ask]))

    answer_of(job)
    rig.save(job)
    clones, first_answers = [], []
    for replica in "abc":
        first = rig.path(f"answer-{replica}")
        canary = f'nsenter --net="$CKPT_NETNS" {shlex.join(ask)} >{first}'
        options = ["--clone", "--set", f"REPLICA={replica}", "--after", canary]
        clones.append(rig.restore_copy(job, *options))
        first_answers.append(json.loads(first.read_text()))

    original = answer_of(job)
    assert (original["replica"], original["generation"]) == ("original", 0)
    for answers in (first_answers, [answer_of(clone) for clone in clones]):
        assert [(a["replica"], a["generation"]) for a in answers] == [(r, 1) for r in "abc"]
        for generator in original["samples"]:
            assert len({answer["samples"][generator] for answer in (original, *answers)}) == 4


def evaluate(connection_file, code):
    from jupyter_client import BlockingKernelClient

    client = BlockingKernelClient(connection_file=str(connection_file))
    client.load_connection_file()
    client.start_channels(hb=False)
    try:
        reply = client.execute(code, user_expressions={"it": "it"}, reply=True, timeout=60)
    finally:
        client.stop_channels()
    return reply["content"]["user_expressions"]["it"]["data"]["text/plain"]


@pytest.mark.skipif(not importlib.util.find_spec("ipykernel"), reason="needs ipykernel")
def test_a_jupyter_kernel_lives_on_under_another_parent(rig):
    page = (SOURCE / "docs/python.md").read_text()
    (specification,) = re.findall(r"^```json\n(.*?)^```$", page, re.M | re.S)
    connection = rig.path("kernel.json")
    here = {"ckpt": CKPT, "python3": sys.executable, "{connection_file}": connection}
    command = [here.get(word, word) for word in json.loads(specification)["argv"]]
    # Jupyter tells a kernel by this variable which parent to watch.
    env = rig.environment({"JPY_PARENT_PID": os.getpid(), "HOME": rig.root}, None)
    kernel = rig.start(command, ready=0, env=env)
    wait_until(lambda: connection.exists() and "}" in connection.read_text(), "the kernel", 60)
    assert evaluate(connection, "import os; it = 41") == "41"
    rig.save(kernel)
    assert evaluate(connection, "it = 0") == "0"
    kernel.end()

    # As a clone it is a child of init, as it would be outside the tests.
    kernel = rig.restore_copy(kernel, "--clone", "--netns", f"/proc/{os.getpid()}/ns/net")
    # A kernel that watches its parent looks once a second.
    time.sleep(1.5)
    assert evaluate(connection, "it = it + 1, os.getppid()") == "(42, 1)"

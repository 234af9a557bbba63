"""Promise: what the last release stored, left running or told its scripts still works here.

tools/setup/build-release.sh builds that release; CKPT_RELEASE names another build or install tree
of it. Both programs work on this tree's sample job and simulated driver.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import rig as rig_module
from harness import wait_until
from rig import BUILD, SOURCE, TRACK, biggest_pack, flip
from supervision import Run

RELEASE = Path(os.environ.get("CKPT_RELEASE") or SOURCE / ".deps/releases/last").absolute()
STAND_IN = "libexec/ckpt/bin/cuda-checkpoint"

pytestmark = pytest.mark.simulated
both_directions = pytest.mark.parametrize(
    ("client", "server"), [(RELEASE, BUILD), (BUILD, RELEASE)], ids=["old-to-new", "new-to-old"]
)


@pytest.fixture(autouse=True)
def release_is_built():
    if not (RELEASE / "bin/ckpt").exists():
        # In CI a skip would hide that nothing was compared.
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("needs the last release: run tools/setup/build-release.sh")


@contextlib.contextmanager
def using(tree):
    """Within this, the rig's commands and servers are those of `tree`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig_module, "CKPT", tree / "bin/ckpt")
        yield


def small_job(rig, **options):
    return rig.job(gpu="12M", host="2M", **options)


def has_agent(job):
    return "ckpt-agent-" in Path(f"/proc/{job.pids[-1]}/maps").read_text()


def run(rig, *command):
    words = [str(word) for word in command]
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    return subprocess.run(words, env=rig.environment({}, None), timeout=60, check=False, **pipes)


def assert_survives_a_cycle(rig, job, *flags):
    """This tree saves and restores the job, taking over from any agent that is in it."""
    job.check()
    saved = rig.stop(job, "--engine", "stream", *flags, to=rig.path("again"))
    rig.restore(source=rig.path("again"))
    rig.assert_unharmed(job)
    return saved


# Snapshots


@pytest.mark.parametrize("engine", ["stream", "driver"])
def test_its_snapshot_restores_and_serves_as_a_parent(rig, engine):
    job = small_job(rig, children=1)
    with using(RELEASE):
        assert rig.stop(job, "--engine", engine, "--compress", "always")["engine"] == engine
    rig.ckpt("verify", rig.path())
    assert rig.restore()["engine"] == engine
    assert has_agent(job) == (engine == "stream")
    saved = rig.save(job, "--engine", engine, "--parent", rig.path(), to=rig.path("child"))
    # The driver's image is at another address each time, so few of its chunks are the same.
    assert saved["shared_bytes" if engine == "stream" else "reused_bytes"] > 0
    rig.ckpt("verify", rig.path("child"))
    assert_survives_a_cycle(rig, job)


def test_its_series_goes_on_with_its_own_job_only(rig):
    def save_series(job):
        series = rig.spawn("save", "--pid", job.pid, "--to", rig.path(), "--every", "1h", "--json")
        result = json.loads(series.stdout.readline())
        if result["ok"]:
            series.terminate()
        series.communicate(timeout=60)
        return result["location"][-1] if result["ok"] else result["error"]["id"]

    job = small_job(rig)
    with using(RELEASE):
        assert save_series(job) == "1"
    assert save_series(small_job(rig)) == "wrong-job"
    assert save_series(job) == "2"
    job.end()
    rig.ckpt("delete", rig.path("snap/snap-000002"))
    rig.restore()
    assert save_series(job) == "2"
    job.end()
    rig.ckpt("delete", rig.path("snap/snap-000002"))
    rig.path("snap/.ckpt-series").unlink()
    run = Run(rig, rig.path(), command=rig.sample_command(gpu="12M", host="2M"))
    run.until(run.origin, "the job").process.send_signal(signal.SIGUSR1)
    run.until(lambda: run.job.lines("check"), "a check").notice()
    assert run.job.lines("check")[0][2] == "passed" and run.saves()[0].endswith("snap-000002")


def test_its_incremental_snapshot_restores_without_the_parent(rig):
    job = small_job(rig)
    with using(RELEASE):
        rig.save(job, to=rig.path("parent"))
        assert rig.stop(job, "--parent", rig.path("parent"))["shared_bytes"] > 0
    shutil.rmtree(rig.path("parent"))
    rig.ckpt("verify", rig.path())
    rig.restore()
    assert assert_survives_a_cycle(rig, job, "--parent", rig.path())["shared_bytes"] > 0


def test_its_stream_restores_from_standard_input(rig):
    job = small_job(rig)
    with using(RELEASE), rig.path("stream").open("wb") as stream:
        save = rig.spawn("save", "--pid", job.pid, "--to", "-", stdout=stream)
        stderr = save.communicate(timeout=60)[1]
    assert save.returncode == 0, stderr
    job.end()
    for command in (["verify", "-"], ["copy", "-", rig.path()], ["restore", "--from", "-"]):
        with rig.path("stream").open("rb") as stream:
            rig.ckpt(*command, stdin=stream)
    assert_survives_a_cycle(rig, job, "--parent", rig.path())


# Jobs that were in its hands when ckpt was upgraded


@pytest.mark.parametrize(
    "flags", [[], ["--keep-buffer"], ["--to"], ["--engine", "driver"]], ids=str
)
def test_a_job_that_it_suspended_resumes(rig, flags):
    job = small_job(rig, children=1)
    suspend = ["suspend", "--pid", job.pid, *flags, *[rig.path()] * (flags == ["--to"])]
    for tree in (RELEASE, BUILD):
        with using(tree):
            rig.ckpt(*suspend)
        assert rig.ckpt("status", "--pid", job.pid)["state"] == "suspended"
        rig.ckpt("resume", "--pid", job.pid)
        assert not rig.path().exists()
        rig.assert_unharmed(job)


def tracked_ranks(rig):
    """With the release's tracker in them."""
    return rig.ranks(2, "descriptor", "ipc", prefix=[RELEASE / "bin/ckpt", *TRACK[1:]])


@pytest.mark.parametrize("flags", [[], ["--keep-buffer"], ["--to"]], ids=str)
def test_a_tracked_job_that_it_suspended_resumes(rig, flags):
    job = tracked_ranks(rig)
    for tree in (RELEASE, BUILD):
        with using(tree):
            rig.ckpt("suspend", "--pid", job.pid, *flags, *[rig.path()] * (flags == ["--to"]))
        assert rig.ckpt("resume", "--pid", job.pid)["engine"] == "device"
        rig.assert_unharmed(job)


def test_its_tracked_and_encrypted_snapshot_with_files_restores_and_serves_as_a_parent(rig):
    job, table = tracked_ranks(rig), rig.path("out/table.csv")
    table.parent.mkdir()
    table.write_text("as saved")
    with using(RELEASE):
        rig.ckpt("keygen", rig.path("key"))
        rig.env["CKPT_ENCRYPT_KEY"] = rig.path("key")
        rig.stop(job, "--files", table.parent)
    table.unlink()
    assert rig.restore()["engine"] == "device"
    assert table.read_text() == "as saved"
    job.check()
    assert rig.stop(job, "--parent", rig.path(), to=rig.path("child"))["reused_bytes"] > 0
    rig.restore(source=rig.path("child"))
    rig.assert_unharmed(job)


def test_no_gpu_is_filled_early_for_its_tracker(rig):
    rig.set("total", 1 << 30)
    job = rig.start([RELEASE / "bin/ckpt", *TRACK[1:], *rig.sample_command(gpu="60M", host="1M")])
    assert rig.stop(job)["engine"] == "device"
    rig.restore("--trace", rig.path("trace"))
    assert "early fill" not in rig.path("trace").read_text()
    rig.assert_unharmed(job)


def test_a_process_that_its_stand_in_checkpointed_is_restored(rig):
    job = small_job(rig)
    for tree, state in ((RELEASE, "checkpointed\n"), (BUILD, "running\n")):
        assert run(rig, tree / STAND_IN, "--toggle", "--pid", job.pid).returncode == 0
        for asked in (RELEASE, BUILD):
            assert run(rig, asked / STAND_IN, "--get-state", "--pid", job.pid).stdout == state
    rig.assert_unharmed(job)


@pytest.mark.parametrize(
    ("flags", "gpu", "call"),
    [
        # More than the ring holds, so that the driver is still in mid-copy.
        pytest.param(["--stop"], "300M", "pwrite:20", id="while-the-gpu-is-copied"),
        pytest.param(["--stop"], "12M", "fsync:1", id="before-it-is-durable"),
        pytest.param([], "12M", "pwrite:3", id="into-the-spool"),
    ],
)
def test_a_save_of_its_that_was_killed_is_recovered(rig, flags, gpu, call):
    job = rig.job(gpu=gpu, host="2M")
    with using(RELEASE):
        # Otherwise the fault could meet the self-test.
        for command in ("suspend", "resume"):
            rig.ckpt(command, "--pid", job.pid)
        fault = {"FAULT": "both", "FAULT_AT": call}
        assert rig.save(job, *flags, "--io", "sync", fault=fault, code=None).code == -9
    wait_until(lambda: rig.ckpt("status", "--pid", job.pid)["state"] != "busy", "its worker to die")
    assert rig.ckpt("status", "--pid", job.pid)["state"] == "interrupted"
    rig.ckpt("recover", "--pid", job.pid)
    rig.assert_unharmed(job)


# Nodes


@both_directions
def test_a_node_of_the_other_protocol_is_refused_and_the_job_is_left_alone(rig, client, server):
    version = {RELEASE: 1, BUILD: 2}
    job = small_job(rig)
    with using(server):
        node = rig.serve("--allow-restore")
    for command in (
        ["save", "--pid", job.pid, "--stop", "--to", node.url("snap")],
        ["migrate", "--pid", job.pid, "--clone", "--to", node.url()],
        ["restore", "--from", node.url("snap")],
    ):
        with using(client):
            refused = rig.ckpt(*command, code=3)
        refused.says(f"speaks protocol {version[server]}, and this ckpt {version[client]}")
        refused.says("Upgrade ckpt on both nodes" if client == BUILD else "Upgrade the older one")
        assert refused.stderr.count("speaks protocol") == 1
    assert node.stop() == 0
    assert f"protocol {version[client]}, and this ckpt {version[server]}" in node.log.read_text()
    rig.assert_unharmed(job)


def test_what_its_server_stored_is_served_and_reused(rig):
    job = small_job(rig)
    with using(RELEASE):
        node = rig.serve()
        rig.stop(job, to=node.url("first"))
    assert node.stop() == 0
    node = rig.serve(directory=node.directory)
    rig.restore(source=node.url("first"))
    job.check()
    assert rig.save(job, to=node.url("second"))["reused_bytes"] > 1 << 20
    rig.ckpt("verify", node.url("second"))


def test_a_snapshot_of_format_1_is_served_copied_and_reused(rig):
    node = rig.serve()
    old = shutil.copytree(SOURCE / "tests/golden/format-1", node.directory / "old")
    subprocess.run(["chmod", "-R", "go-w", old], check=True)
    rig.ckpt("verify", node.url("old"))
    assert "format 1" in run(rig, BUILD / "bin/ckpt", "inspect", old).stdout
    rig.ckpt("copy", node.url("old"), rig.path())
    assert rig.ckpt("copy", rig.path(), node.url("new"))["shared_bytes"] > 0
    for copy in (rig.path(), node.url("new")):
        assert rig.ckpt("verify", copy)["raw_bytes"] == rig.ckpt("verify", old)["raw_bytes"]


# Flags

OPTION = re.compile(r"^ +(-[-\w,]+)(?: (\S+))?", re.M)
EXAMPLES = {
    "ADDRESS:PORT": ["127.0.0.1:0"],
    "COMMAND": ["true"],
    "DURATION": ["0", "1h30m"],
    "ID": ["0"],
    "NAME": ["USR1"],
    "ID,...": ["0,1"],
    "INT:POSITIVE": ["1"],
    "KEY=VALUE": ["a=b"],
    "LOCATION": ["snap", "tcp://127.0.0.1:1/snap", "-"],
    "N": ["1", "256"],
    "PATH": ["file"],
    "PID": ["1"],
    "SIZE": ["1.5GiB", "2 gb"],
    "TEXT": ["{0}={0}".format("GPU-00000000-0000-0000-0000-000000000001")],
    "UINT": ["0"],
}


def uses_of_flags(help_text):
    """Each spelling of each flag, with each of its choices or with examples of its type."""
    for names, kind in OPTION.findall(help_text):
        choices = re.findall(r"[a-z]+", kind)
        for name in names.split(","):
            if not kind:
                yield [name]
            yield from ([name, value] for value in (choices or EXAMPLES[kind] if kind else []))


def assert_flags_are_accepted(rig, program, *command):
    """With --help the words are parsed and nothing is done. But --help also excuses an unknown
    flag, so each one must be listed as well."""
    uses = list(uses_of_flags(run(rig, RELEASE / program, *command, "--help").stdout))
    listed = OPTION.findall(run(rig, BUILD / program, *command, "--help").stdout)
    takes_value = {name: bool(kind) for names, kind in listed for name in names.split(",")}
    for use in uses:
        assert takes_value.get(use[0]) == (len(use) == 2), (command, use)
        parsed = run(rig, BUILD / program, *command, *use, "--help")
        assert parsed.returncode == 0, (command, use, parsed.stderr)
    return {use[0] for use in uses}


@pytest.mark.unprivileged
def test_every_flag_of_every_command_is_still_accepted(rig):
    listing = run(rig, RELEASE / "bin/ckpt", "--help").stdout.partition("Subcommands:")[2]
    commands = re.findall(r"^  (\w+) ", listing, re.M)
    assert {"save", "serve", "run"} <= set(commands)
    assert "--version" in assert_flags_are_accepted(rig, "bin/ckpt")
    for command in commands:
        flags = assert_flags_are_accepted(rig, "bin/ckpt", command)
        assert command == "run" or {"-q", "--json", "--criu"} <= flags
        assert f"ckpt {command}" in run(rig, BUILD / "bin/ckpt", "help", command).stdout


@pytest.mark.unprivileged
def test_every_flag_of_the_stand_in_is_still_accepted(rig):
    assert {"-p", "--action", "--device-map"} <= assert_flags_are_accepted(rig, STAND_IN)


# Results

# These follow the timing of a run: a stage may be waited for in one and not in the next.
BY_CHANCE = {".limited_by"}
# So does how far a command gets before it fails: damage is found by reads that run ahead.
PROGRESS = (".phases.", ".generation")
# Scripts branch on these, so their values must stay too.
WORDS = {".ok", ".engine", ".kind", ".state", ".processes[].state", ".after_status"}


def fields(value, path=""):
    """Every path into a JSON value, with its type."""
    found = {(path, value if path in WORDS else type(value).__name__)}
    if isinstance(value, dict):
        found = found.union(*(fields(inner, f"{path}.{key}") for key, inner in value.items()))
    if isinstance(value, list):
        found = found.union(*(fields(inner, f"{path}[]") for inner in value))
    return found


def results_of_a_tour(rig, directory):
    """Has every command succeed and fail, and returns what each printed, by name."""
    results = {}

    def ask(name, *arguments, **options):
        results[name] = rig.ckpt(*arguments, code=None, **options)
        return results[name]

    directory.mkdir(mode=0o700)
    snap, child, copy, state, absent = (directory / name for name in "abcde")
    job = small_job(rig, children=1)
    pid = ["--pid", job.pid]
    nobody = ["--pid", 2**31 - 1]
    node = rig.serve("--allow-restore", "--json")

    ask("no command", "frobnicate")
    ask("unknown flag", "save", *pid, "--to", snap, "--frobnicate")
    ask("keygen", "keygen", directory / "key")
    ask("keygen over a key", "keygen", directory / "key")
    taken = ["--listen", f"{node.host}:{node.port}"]
    ask("serve on a busy port", "serve", *taken, "--dir", directory / "store")
    ask("check the host", "check")
    ask("check a job", "check", *pid, "--to", snap)
    ask("status", "status", *pid)
    for command in ("check", "status", "suspend", "resume", "recover"):
        ask(f"{command} of nobody", command, *nobody)
    ask("save of nobody", "save", *nobody, "--to", snap)

    ask("save", "save", *pid, "--to", snap, "--after", "exit 7")
    ask("save with a parent", "save", *pid, "--to", child, "--parent", snap)
    ask("save to a peer", "save", *pid, "--to", node.url("snap"))
    ask("save over a snapshot", "save", *pid, "--to", snap)
    ask("save after a failed hook", "save", *pid, "--to", absent, "--before", "false")
    rig.set("busy")
    ask("save of a busy GPU", "save", *pid, "--to", absent, "--lock-timeout", "50ms")
    (rig.gpu / "busy").unlink()
    ask("check a restore beside the original", "check", "--from", snap)
    ask("restore beside the original", "restore", "--from", snap)

    ask("copy", "copy", snap, copy)
    ask("copy to a peer", "copy", snap, node.url("copy"))
    ask("copy of nothing", "copy", absent, state)
    for command in ("inspect", "verify"):
        ask(command, command, child)
        ask(f"{command} of nothing", command, absent)
    flip(biggest_pack(copy), 5000)
    ask("verify of damage", "verify", copy)

    for name, flags in (("RAM", []), ("a directory", ["--to", state])):
        ask(f"suspend to {name}", "suspend", *pid, *flags)
        ask(f"status in {name}", "status", *pid)
        ask(f"suspend again from {name}", "suspend", *pid)
        rig.set("occupied", 1 << 40)
        ask(f"resume from {name} on a full GPU", "resume", *pid)
        rig.set("occupied", 0)
        ask(f"resume from {name}", "resume", *pid)
    ask("recover", "recover", *pid)

    assert ask("save --stop", "save", *pid, "--to", snap, "--force", "--stop").code == 0
    job.reap()
    ask("restore of damage", "restore", "--from", copy)
    ask("restore of nothing", "restore", "--from", absent)
    ask("restore", "restore", "--from", snap)
    job.check()

    ask("migrate beside itself", "migrate", *pid, "--to", node.url())
    moved = ask("migrate", "migrate", *pid, "--to", node.url(), "--clone", "--precopy")
    rig.adopt(moved["pid"], job.log, 2).end()
    job.end()
    node.stop()
    results["serve"] = rig_module.Outcome(node.process, node.log.read_text().splitlines()[-1], "")
    return results


def test_exit_codes_and_json_fields_remain(rig):
    with using(RELEASE):
        old = results_of_a_tour(rig, rig.path("old"))
    new = results_of_a_tour(rig, rig.path("new"))
    assert {outcome.code for outcome in old.values()} == {0, 1, 2, 3, 4}
    assert {name: new[name].code for name in old} == {name: old[name].code for name in old}

    lost = {name: fields(dict(old[name])) - fields(dict(new[name])) for name in old}
    by_chance = set()
    for name, missing in lost.items():
        excused = {
            (path, kind)
            for path, kind in missing
            if path in BY_CHANCE or (old[name].code != 0 and path.startswith(PROGRESS))
        }
        missing -= excused
        by_chance |= excused
    assert {name: missing for name, missing in lost.items() if missing} == {}
    assert by_chance <= set().union(*(fields(dict(outcome)) for outcome in new.values()))


def test_run_still_passes_on_the_status_and_sets_the_same_variables(rig):
    old, new = (
        run(rig, tree / "bin/ckpt", "run", "--", "sh", "-c", "env; exit 42; torchrun train.py")
        for tree in (RELEASE, BUILD)
    )
    assert old.returncode == new.returncode == 42
    assert set(old.stdout.splitlines()) <= set(new.stdout.splitlines())
    for words in ([], ["--", rig.path("absent")]):
        old, new = (run(rig, tree / "bin/ckpt", "run", *words) for tree in (RELEASE, BUILD))
        assert old.returncode == new.returncode != 0

"""A job on several nodes is saved and restored as one. Its streams show a lost or repeated byte."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from groups import Group, Trap, mesh, start_node
from harness import descendants, process_state, wait_until
from supervision import PREEMPTED, Run


def add_nodes(switch, count, **options):
    return [switch.add_node(**options) for _ in range(count)]


def say_status(rig, rank, status):
    """Has a part that rests exit."""
    rig.path("status").write_text(str(status))
    rig.path("status").rename(rig.path(f"exit-{rank}"))


def numbers_in(directory):
    return sorted(int(path.name[-6:]) for path in directory.glob("snap-*"))


@pytest.mark.parametrize("ipv6", [False, True])
def test_the_nodes_come_back_wherever_they_are_put(rig, switch, ipv6):
    first = add_nodes(switch, 3, ipv6=ipv6)
    group = Group(rig, rig.path(), first).go_on().notice(2)
    elsewhere = add_nodes(switch, 3, ipv6=ipv6)
    for number, nodes in enumerate([first, first[::-1], elsewhere], 1):
        last_steps = [run.steps()[-1] for run in group.runs]
        group = Group(rig, rig.path(), nodes).go_on(150)
        assert group.origins() == {number}
        assert [run.steps()[0] - 1 for run in group.runs] == last_steps
        assert [run.job.lines("step")[-1][3] for run in group.runs] == [n.address for n in nodes]
        for run in group.runs:
            run.process.send_signal(signal.SIGUSR1)
        for run, caller in zip(group.runs, "120", strict=True):
            run.until(lambda r=run: r.job.lines("met"), "new connections")
            assert run.job.lines("met")[0][2] == caller
        group.go_on().notice(number % 3)
        assert [one["warnings"] for run in group.runs for one in run.results()] == [[]] * 6
    group.assert_no_firewall()
    for directory in (rig.path(), rig.path() / "ckpt-node-1", rig.path() / "ckpt-node-2"):
        assert numbers_in(directory) == [3, 4]
    book = json.loads(rig.path("snap/snap-000004/manifest.json").read_text())["group"]
    assert book["address_book"] and not Path("/run/ckpt-nodes", book["address_book"]).exists()
    rig.assert_tidy()


def test_a_lost_node_ends_the_others_and_all_go_on_from_one_snapshot(rig, place):
    # These nodes share the network that has the store, and differ by their loopback addresses.
    class Here:
        prefix = ()

        def __init__(self, number):
            self.address = f"127.0.0.{number}"

    group = Group(rig, place("run"), [Here(2), Here(3)], "--every", "300ms").go_on().await_saves(3)
    group.lose(1)

    def listed():
        # A server has the parts beside the series, and the others within it.
        found = rig.ckpt("list", place("" if place("").startswith("tcp") else "run"))
        return [one["location"] for one in found["snapshots"]]

    newest = max(int(one[-6:]) for one in listed() if "ckpt-node" not in one)
    group = Group(rig, place("run"), [Here(4), Here(5)]).go_on(150)
    assert group.origins() == {newest}
    group.notice()

    assert sorted(int(one[-6:]) - newest for one in listed())[-4:] == [0, 0, 1, 1]
    rig.ckpt("prune", place("run"), "--keep", 1)
    assert [int(one[-6:]) for one in listed()] == [newest + 1] * 2
    Group(rig, place("run"), [Here(2), Here(3)]).go_on().lose(0)
    rig.ckpt("delete", place("run"))
    assert listed() == []


@pytest.mark.parametrize("how", ["missing", "damaged", "foreign"])
def test_one_bad_part_sends_all_back_to_the_snapshot_before(rig, switch, how):
    nodes = add_nodes(switch, 3)
    Group(rig, rig.path(), nodes).go_on().notice()
    Group(rig, rig.path(), nodes).go_on().notice()
    part = rig.path() / "ckpt-node-2/snap-000002"
    if how == "damaged":
        for pack in set(part.glob("*.pack")):
            if pack.stat().st_nlink == 1:
                pack.write_bytes(bytes(pack.stat().st_size))
    else:
        shutil.rmtree(part)
    if how == "foreign":
        shutil.copytree(part.with_name("snap-000001"), part)
    rig.ckpt("verify", rig.path(), code=4).says("ckpt-node-2")
    assert Group(rig, rig.path(), nodes).go_on(150).origins() == {1}


def test_a_copy_has_all_the_parts(rig, switch):
    nodes = add_nodes(switch, 2)
    Group(rig, rig.path(), nodes).go_on().notice()
    rig.ckpt("copy", rig.path(), rig.path("plain"), code=3).says("snap-000001")
    rig.path("other").mkdir(0o700)
    rig.ckpt("copy", rig.path(), rig.path("other/snap-000005"))
    shutil.rmtree(rig.path())
    rig.ckpt("verify", rig.path("other"))
    assert Group(rig, rig.path("other"), nodes, "--allow", "wrong-job").go_on().origins() == {5}


def test_a_snapshot_is_deleted_with_its_parts(rig, switch):
    nodes = add_nodes(switch, 2)
    for _ in range(3):
        Group(rig, rig.path(), nodes, "--keep", 3).go_on().notice()
    for number, left in ((3, [1, 2]), (1, [2])):
        rig.ckpt("delete", rig.path() / f"snap-{number:06}")
        assert numbers_in(rig.path()) == numbers_in(rig.path() / "ckpt-node-1") == left


def test_the_lease_is_kept_until_the_last_part_has_ended(rig, switch):
    group = Group(rig, rig.path(), add_nodes(switch, 2), "--lease", "8s").go_on()
    rig.path("rest").touch()
    wait_until(lambda: all(run.job.lines("rests") for run in group.runs), "a rest")
    say_status(rig, 0, 0)
    wait_until(lambda: not process_state(group.leader.pid_of()), "the end of node 0's part")
    # Two of these may be from before that.
    records = set()
    record = rig.path() / ".ckpt-series"
    wait_until(lambda: records.add(record.read_text()) or len(records) > 2, "renewals")
    say_status(rig, 1, 0)
    group.ends(0)


def test_a_death_on_any_node_keeps_the_last_snapshot_from_before_it(rig, switch):
    options = ["--every", "200ms", "--keep", 1]
    group = Group(rig, rig.path(), add_nodes(switch, 2), *options, command=mesh("--worker"))
    # The first may have begun before the worker did.
    group.go_on().await_saves(2)
    os.kill(descendants(group[1].pid_of())[1], signal.SIGKILL)
    group.await_saves(3).notice()
    assert "on node 1, process" in group.leader.errors
    assert len(numbers_in(rig.path())) == 2
    assert numbers_in(rig.path()) == numbers_in(rig.path() / "ckpt-node-1")


def test_the_job_has_finished_only_when_every_part_has(rig, switch):
    nodes = add_nodes(switch, 2)
    Group(rig, rig.path(), nodes).go_on().notice()
    for statuses, code in (({1: 3}, 3), ({0: 0, 1: 4}, 4), ({}, 0), ({1: 0, 0: 0}, 0)):
        group = Group(rig, rig.path(), nodes).go_on()
        rig.path("rest").touch()
        wait_until(lambda g=group: all(run.job.lines("rests") for run in g.runs), "a rest")
        # Each then exits with 0, and has not finished.
        for run in [] if statuses else group.runs:
            run.process.send_signal(signal.SIGINT)
        for rank, status in statuses.items():
            say_status(rig, rank, status)
            wait_until(lambda r=group[rank]: r.job.lines("exits"), "its exit")
        group.ends(code)
        for name in ("rest", "exit-0", "exit-1"):
            rig.path(name).unlink(missing_ok=True)
    Group(rig, rig.path(), nodes).ends(0, "is not run again")
    Group(rig, rig.path(), nodes, "--fresh").go_on()


def test_only_this_start_s_own_nodes_join(rig, switch):
    nodes = add_nodes(switch, 3)
    start = {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}
    leader = start_node(rig, rig.path(), nodes, 0, "--verbose", env=start)
    second = start_node(rig, rig.path(), nodes, 1, env=start)
    leader.until(lambda: "has joined" in leader.errors, "node 1")

    def refused(phrase, among, rank, env):
        run = start_node(rig, rig.path(), among, rank, env=env)
        run.until(lambda: phrase in run.errors or run.process.poll(), phrase).kill()
        assert phrase in run.errors

    refused("another start", nodes, 2, start | {"SLURM_RESTART_COUNT": 0})
    refused("already has node 1", nodes, 1, start)
    start_node(rig, rig.path(), nodes[:2], 1, env=start).ends(125, "node 0 has --nodes 3")

    # It has an invitation, but with the secret of another start.
    record = (rig.path() / ".ckpt-series").read_text()
    rig.path("stale").mkdir(0o700)
    secret = record.partition('"secret":"')[2][:32]
    rig.path("stale/.ckpt-series").touch(0o600)
    rig.path("stale/.ckpt-series").write_text(record.replace(secret, secret[::-1]))
    stale = start_node(rig, rig.path("stale"), nodes, 2, "--verbose", env=start)
    stale.until(lambda: "another key" in stale.errors, "its refusal").kill()

    assert not leader.has_begun()
    for run in (start_node(rig, rig.path(), nodes, 2, env=start), second, leader):
        run.go_on()


def test_a_node_that_waits_in_vain_says_for_whom(rig, switch):
    nodes = add_nodes(switch, 3)
    start_node(rig, rig.path(), nodes, 1, "--join-timeout", "1s").ends(125, "node 0 has not come")
    start_node(rig, rig.path(), nodes, 0, "--join-timeout", "1s").ends(125, "not joined: 1, 2")
    waiting = start_node(rig, rig.path(), nodes, 1)
    waiting.until(lambda: "looks for node 0" in waiting.errors, "its start").notice()


def test_slurm_and_the_default_route_give_the_defaults(rig, switch):
    nodes = add_nodes(switch, 2)
    step = {"SLURM_STEP_NUM_NODES": 2, "SLURM_STEP_NUM_TASKS": 2}

    def start(rank):
        env = step | {"SLURM_NODEID": rank, "MESH": " ".join(node.address for node in nodes)}
        options = {"command": mesh()(rank, nodes), "prefix": nodes[rank].prefix, "env": env}
        return Run(rig, rig.path(), "--notice", "URG", **options)

    start(0).ends(2, "--node-address")
    for node in nodes:
        node.run("ip route add default dev link0")
    runs = [start(0), start(1)]
    for run in runs:
        run.go_on()
    # Slurm sends it to every process of a step, and the job ignores this one.
    for pid in [pid for run in runs for pid in descendants(run.process.pid)]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGURG)
    for run in runs:
        assert len(run.ends(PREEMPTED).saves()) == 1

    rig.restore(code=3).says("2 nodes", "--nodes 2")
    rig.restore(source=rig.path() / "ckpt-node-1", code=3).says("--nodes 2")
    Run(rig, rig.path(), "--allow", "wrong-job").ends(125, "--nodes 2")
    Group(rig, rig.path(), add_nodes(switch, 3)).ends(125, "2 nodes, and not on 3")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--nodes", 2], "needs --node-rank"),
        (["--nodes", 2, "--node-rank", 2], "below --nodes"),
        (["--node-rank", 1], "below --nodes"),
        (["--nodes", 1025], "from 1 to 1024"),
        (["--nodes", 2, "--node-rank", 0, "--node-address", "0.0.0.0"], "one IP address"),
        (["--nodes", 2, "--node-rank", 0, "--node-address", "192.0.2.77"], "not an address of"),
    ],
)
def test_wrong_options_are_named(rig, options, phrase):
    Run(rig, rig.path(), *options).ends(2, phrase)


def test_a_connection_to_another_program_on_a_node_is_closed(rig, switch):
    """Only its two ends tell it from a link."""
    nodes = add_nodes(switch, 2)
    serve = """
import socket, time
listener = socket.create_server(("", 9))
print(flush=True)
client = listener.accept()
time.sleep(600)
"""
    command = [*nodes[0].prefix, sys.executable, "-c", serve]
    server = rig.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
    rig.callback(server.kill)
    server.stdout.readline()

    def with_client(rank, among):
        opening = f"exec 9<>/dev/tcp/{among[0].address}/9; " * rank
        return ["bash", "-c", opening + 'exec "$@"', "-", *mesh()(rank, among)]

    group = Group(rig, rig.path(), nodes, command=with_client).go_on().notice()
    assert ["outer-connections" in run.errors for run in group.runs] == [False, True]
    Group(rig, rig.path(), nodes, command=with_client).go_on(150)
    table = subprocess.check_output([*nodes[1].prefix, "cat", "/proc/net/tcp"], text=True)
    established = [row for row in table.splitlines() if " 01 " in row]
    assert [sum(f":{port:04X} " in row for row in established) for port in (9, 7000)] == [0, 1]


@pytest.mark.parametrize("count", [2, 3])
def test_kernels_that_wait_for_another_node_are_brought_level(rig, switch, count):
    def start(*options):
        return Group(rig, rig.path(), add_nodes(switch, count), *options, command=mesh("--gpu"))

    group = start("--every", "200ms").go_on().await_saves(3).go_on().notice()
    assert group.leader.results()[-1]["engine"] == "device"
    assert not any("lock-timeout" in run.errors for run in group.runs), group.leader.errors
    start("--every", "200ms").go_on(5).await_saves().go_on()


@pytest.mark.parametrize("late", [0, 1])
def test_a_node_that_starts_cuda_during_a_save_does_not_hold_up_the_others(rig, switch, late):
    rig.path(f"late-{late}").touch()
    trap = Trap(rig, late)
    options = {"command": mesh("--gpu"), "env": {late: trap.env}.get}
    group = Group(rig, rig.path(), add_nodes(switch, 2), "--every", "200ms", **options)
    wait_until(lambda: group[1 - late].job.lines("has"), "the other node's context", 120)
    # The first of these saves may have looked at the other node before that.
    for _ in range(2):
        trap.set("ready")
        trap.worker(group.forgive())
    failures = len(group.leader.failures())
    rig.path(f"late-{late}").unlink()
    group.go_on()
    trap.release()
    group.await_saves().go_on()
    assert "started to use CUDA" in str(group.leader.failures()[failures:]), group.leader.errors
    assert not any("lock-timeout" in run.errors for run in group.runs), group.leader.errors


@pytest.mark.long
def test_32_nodes(rig, switch):
    slow = mesh("--rest", 0.2)
    # On two cores, a node may wait long for its turn.
    options = ["--lease", "90s", "--threads", 1]
    Group(rig, rig.path(), add_nodes(switch, 32), *options, command=slow).go_on().notice(31)
    group = Group(rig, rig.path(), add_nodes(switch, 32), *options, command=slow).go_on(10)
    assert group.origins() == {1}
    os.kill(group[17].top(), signal.SIGKILL)
    for run in group.runs:
        assert run.process.wait(120) in (1, 137), run.errors

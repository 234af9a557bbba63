"""A node of a job on several fails at each message of a save or a restore."""

import os
import signal
import time

import pytest

from groups import Group, Trap, firewall_tables
from harness import process_state, wait_until
from supervision import PREEMPTED

OF_A_SAVE = {
    0: ["number", "ready", "vote", "fenced", "dumped", "open", "stored", "pruned"],
    1: ["ready", "vote", "fenced", "dumped", "open", "stored"],
}
OF_A_RESTORE = ["clear", "built", "open"]
WHILE_PAUSED = ["vote", "fenced", "dumped", "open"]


def trapped(rig, nodes, trap, victim, *options):
    return Group(rig, rig.path(), nodes, *options, env={victim: trap.env}.get)


@pytest.fixture
def nodes(switch):
    """Three, so that one is neither the victim nor node 0."""
    return [switch.add_node() for _ in range(3)]


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_a_worker_is_killed_at_each_message_of_a_save(rig, nodes, victim):
    trap = Trap(rig, victim)
    group = trapped(rig, nodes, trap, victim, "--every", "200ms").go_on()
    for step in OF_A_SAVE[victim]:
        trap.set(step)
        os.kill(trap.worker(group), signal.SIGKILL)
        group.forgive().go_on().await_saves()
    group.notice().assert_no_firewall()
    Group(rig, rig.path(), nodes).go_on(150)


@pytest.mark.long
@pytest.mark.parametrize("how", ["hangs", "is cut off"])
@pytest.mark.parametrize("victim", [0, 1])
def test_the_others_do_not_stay_paused_for_a_silent_node(rig, switch, nodes, victim, how):
    trap = Trap(rig, victim)
    options = ["--every", "200ms", "--peer-timeout", "3s", "--lease", "60s"]
    group = trapped(rig, nodes, trap, victim, *options).go_on().await_saves()
    for step in OF_A_SAVE[victim]:
        failures = len(group[2].failures())
        trap.set(step)
        trap.worker(group)
        if how == "is cut off":
            switch.cut(nodes[victim])
            trap.release()
        if step in WHILE_PAUSED:
            wait_until(lambda n=failures: len(group[2].failures()) > n, "its failure", 30)
            assert group[2].failures()[-1]["id"] == "node-silent"
            wait_until(lambda: process_state(group[2].pid_of()) in ("R", "S"), "its job", 10)
        else:
            time.sleep(0.3)
        trap.release()
        switch.mend(nodes[victim])
        group.forgive().go_on().await_saves()
    group.lose(2).assert_no_firewall()
    Group(rig, rig.path(), nodes).go_on(150)


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_a_node_is_lost_at_each_message(rig, nodes, victim):
    trap = Trap(rig, victim)
    Group(rig, rig.path(), nodes).go_on().notice()
    newest = 1
    for step in OF_A_SAVE[victim]:
        group = trapped(rig, nodes, trap, victim).go_on(10)
        assert group.origins() == {newest}
        trap.set(step)
        group[2].process.terminate()
        trap.worker(group)
        assert firewall_tables(nodes[victim]) == (step != "number")
        group[victim].kill()
        for run in (group[1 - victim], group[2]):
            assert run.process.wait(120) in (PREEMPTED, 6), run.errors
        group.assert_no_firewall()
        # Node 0 says so only once its own part has made the snapshot count.
        newest += victim == 0 and step in ("stored", "pruned")
    for step in OF_A_RESTORE:
        trap.set(step)
        group = trapped(rig, nodes, trap, victim)
        trap.worker(group)
        group.lose(victim).assert_no_firewall()
        assert [run.steps() for run in group.runs] == [[], [], []]
    assert Group(rig, rig.path(), nodes).go_on(150).origins() == {newest}


@pytest.mark.parametrize("victim", [0, 1])
def test_no_part_runs_if_one_cannot_be_restored(rig, nodes, victim):
    trap = Trap(rig, victim)
    Group(rig, rig.path(), nodes).go_on().notice()
    for step in OF_A_RESTORE:
        trap.set(step)
        group = trapped(rig, nodes, trap, victim)
        os.kill(trap.worker(group), signal.SIGKILL)
        group.ends(125, "killed").assert_no_firewall()
        assert [run.steps() for run in group.runs] == [[], [], []]
    Group(rig, rig.path(), nodes).go_on(150)


def test_nodes_that_stay_cut_off_end_and_blame_no_snapshot(rig, switch, nodes):
    Group(rig, rig.path(), nodes).go_on().notice()
    Group(rig, rig.path(), nodes).go_on().notice()
    for victim in (0, 1):
        nodes = [switch.add_node() for _ in range(3)]
        group = Group(rig, rig.path(), nodes, "--lease", "8s").go_on()
        switch.cut(nodes[victim])
        group.ends(PREEMPTED, "is lost")
    assert Group(rig, rig.path(), [switch.add_node() for _ in range(3)]).go_on().origins() == {2}

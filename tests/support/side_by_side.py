"""A pytest plugin that gives each worker of pytest-xdist a host of its own: see isolate.sh.

Without pytest-xdist or --numprocesses, the tests run in a row on the host as it is.
"""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import GIB, SUPPORT, number_in, wait_until

ISOLATE = SUPPORT / "isolate.sh"
# The tests wait for the disk and for timeouts about as long as they compute.
WORKERS_PER_CORE = 3
WORKERS_MAX = 16
# ckpt takes other paths when the host is short of memory, and the biggest tests hold this much.
MEMORY_PER_WORKER = 2 * GIB
KILL_COUNT = Path("/proc/vmstat")


def is_root():
    return os.geteuid() == 0


def is_worker(config):
    return hasattr(config, "workerinput")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    if is_root() and subprocess.call([ISOLATE, "true"]) != 0:
        print("This host refuses namespaces, so the tests run in a row.", file=sys.stderr)
        return 0
    room = number_in("/proc/meminfo", "MemAvailable") * 1024 // MEMORY_PER_WORKER
    return min(WORKERS_PER_CORE * len(os.sched_getaffinity(0)), room, WORKERS_MAX)


@pytest.hookimpl(hookwrapper=True)
def pytest_cmdline_main(config):
    # The default hands tests out in long runs, and would split up a group.
    if config.getoption("numprocesses", None) and config.option.dist == "no":
        config.option.dist = "loadgroup"
    yield


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    # The tests that run without root look at nothing but their own files.
    for spec in specs if is_root() else ():
        spec.python = shlex.join([str(ISOLATE), sys.executable])


@pytest.hookimpl(optionalhook=True, trylast=True)
def pytest_xdist_newgateway(gateway):
    # With --verbose a worker is first asked for its version. If its main thread has not finished
    # with that, the tests get another thread, which cannot handle signals.
    wait_until(lambda: not gateway.remote_status().numexecuting, "an idle worker")
    time.sleep(0.1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not is_worker(config):
        return
    # A worker reads the command line anew, and so has missed the choice in pytest_cmdline_main().
    config.option.loadgroup = True
    items.sort(key=lambda item: not item.get_closest_marker("long"))
    # These take turns, so that none sees another's kill.
    for item in items:
        if item.get_closest_marker("out_of_memory"):
            item.add_marker(pytest.mark.xdist_group("out-of-memory"))


@pytest.fixture(scope="session")
def own_kill_count(pytestconfig):
    """A function that stops or releases the count of out-of-memory kills that this worker sees.

    The kernel counts those of the whole host, and ckpt blames a failure on memory if the count
    has moved meanwhile.
    """
    if not (is_worker(pytestconfig) and is_root()):
        return lambda _is_stopped: None
    # A user namespace may mount /proc only if there is one of which nothing is covered.
    subprocess.run(["mount", "--mkdir", "-t", "proc", "proc", "/run/whole-proc"], check=True)
    copy = Path("/run/vmstat")
    copy.write_text(KILL_COUNT.read_text())

    def set_stopped(is_stopped):
        command = ["mount", "--bind", copy] if is_stopped else ["umount", "--lazy"]
        subprocess.run([*command, KILL_COUNT], check=True)

    set_stopped(True)
    return set_stopped


@pytest.fixture(autouse=True)
def kill_count(request, own_kill_count):
    if not request.node.get_closest_marker("out_of_memory"):
        yield
        return
    own_kill_count(False)
    yield
    own_kill_count(True)

"""The end-to-end tests drive the real ckpt, ptrace and CRIU.

CKPT_BUILD names the build or install tree (default: build/release). The GPU is the simulated one,
unless CKPT_GPU=real.
"""

import concurrent.futures
import os
import signal
import subprocess

import pytest

from containers import RUNC, make_image
from harness import adopt_orphans
from minio import MINIO, Minio
from network import Switch
from rig import BUILD, REAL_GPU, Rig, need


def pytest_configure():
    # A shell's background jobs ignore SIGINT, and so would every program that a test starts.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if os.geteuid() != 0 and not item.get_closest_marker("unprivileged"):
        pytest.skip("needs root")
    if REAL_GPU and item.get_closest_marker("simulated"):
        pytest.skip("needs the simulated driver's controls")
    if not REAL_GPU and item.get_closest_marker("gpu"):
        pytest.skip("needs a real GPU: run tools/test-gpu.sh")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """Shows the ends of a failed test's job logs, which the rig is about to delete."""
    report = (yield).get_result()
    if report.when == "call" and report.failed and "rig" in item.funcargs:
        for log in sorted(item.funcargs["rig"].root.glob("job-*.log")):
            report.sections.append((log.name, log.read_text(errors="replace")[-10000:]))


def pytest_terminal_summary(terminalreporter):
    if not REAL_GPU:
        return
    reports = [
        report
        for outcome in ("passed", "failed", "error")
        for report in terminalreporter.stats.get(outcome, [])
    ]
    terminalreporter.section("GPU suite")
    for report in reports:
        figures = ", ".join(f"{name} {value}" for name, value in report.user_properties)
        name = report.nodeid.partition("::test_")[2]
        terminalreporter.line(f"{report.outcome:7}{report.duration:5.0f} s  {name}  {figures}")


@pytest.fixture(scope="session")
def state_directory(tmp_path_factory):
    """Shared, so that the self-test runs once, and not in whichever test comes first."""
    adopt_orphans()
    state = tmp_path_factory.mktemp("state")
    if os.geteuid() == 0 and not REAL_GPU:
        with Rig(tmp_path_factory.mktemp("self-test"), state) as rig:
            rig.ckpt("suspend", "--pid", rig.job(gpu="2M", host="1M").pid)
    return state


@pytest.fixture
def rig(request, tmp_path, state_directory):
    size = request.node.get_closest_marker("job_size")
    with Rig(tmp_path, state_directory, *size.args if size else ()) as made:
        yield made


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """A container's files in "root", and as "image.tar"."""
    need(RUNC)
    directory = tmp_path_factory.mktemp("image")
    make_image(BUILD, directory / "root", directory / "image.tar")
    return directory


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    need(MINIO)
    # It is another thread's child, so that the rig does not take it for a stray of ckpt's.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        server = thread.submit(Minio, tmp_path_factory.mktemp("minio") / "data").result()
        yield server
        server.stop()


@pytest.fixture
def switch(rig):
    return rig.enter_context(Switch())


@pytest.fixture
def bucket(rig, minio):
    # A GPU host need not have boto3.
    from s3_rig import Bucket

    return Bucket(rig, minio)


@pytest.fixture(params=["directory", "server", "bucket", "encrypted"])
def place(request, rig):
    """Gives the location of a name in it. That of "" is the whole."""
    if request.param == "server":
        return rig.serve().url
    if request.param == "bucket":
        return request.getfixturevalue("bucket").url
    if request.param == "encrypted":
        rig.ckpt("keygen", rig.path("data-key"))
        rig.env["CKPT_ENCRYPT_KEY"] = rig.path("data-key")
    rig.path("store").mkdir()
    return lambda name="": str(rig.path("store") / name)


@pytest.fixture
def mount(rig):
    """Mounts a new tmpfs, or with ext4=True a file system on a loop device."""

    def make(size, ext4=False):
        point = rig.path(f"mount-{len(list(rig.root.glob('mount-*')))}")
        point.mkdir()
        source = ["-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs"]
        if ext4:
            image = point.with_suffix(".img")
            subprocess.run(["mkfs.ext4", "-q", "-m0", image, size], check=True, capture_output=True)
            source = ["-o", "loop", image]
        if subprocess.run(["mount", *source, point], check=False).returncode != 0:
            pytest.skip("cannot mount here")
        rig.callback(subprocess.run, ["umount", "--lazy", point], check=True)
        return point

    return make

"""A Python job in a runc container, with the host's programs and its GPU if there is one."""

import json
import subprocess
from pathlib import Path

import pytest

from containers import RUNC, RuncContainer, make_bundle
from harness import memory_job, script, torch_job, unique_name, wait_until
from rig import BUILD, REAL_GPU, need

JOB = torch_job("llama") if REAL_GPU else memory_job(64)


def test_the_job_is_the_same_after_runcs_checkpoint_and_restore(rig, mount):
    need(RUNC)
    bundle, log = rig.path("bundle"), rig.new_log()
    # The runtime names only the volume, and not what is mounted within it.
    volume = mount("1M")
    inner = volume / "inner"
    inner.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", inner], check=True)
    (inner / "file").write_text("of the host")
    make_bundle(bundle, JOB, {"/volume": volume})
    runc = RuncContainer(bundle, BUILD, log, rig.environment({}, None))

    def start(*verb):
        return rig.adopt(runc.start(*verb), log)

    rig.callback(runc.delete)
    job = start("run")
    wait_until(lambda: job.lines("ready") or not job.alive(), "the job", 400)
    runc("checkpoint", "--image-path", rig.path())
    job.reap()
    assert rig.ckpt("inspect", rig.path())["engine"] == ("stream" if REAL_GPU else "none")
    job = start("restore", "--image-path", rig.path())
    job.check()
    assert Path(f"/proc/{job.pid}/root/volume/inner/file").read_text() == "of the host"

    runc.delete()
    job.reap()
    subprocess.run(["umount", inner], check=True)
    inner.rmdir()
    inner.symlink_to("/proc")
    with pytest.raises(subprocess.CalledProcessError):
        start("restore", "--image-path", rig.path(), "--work-path", rig.path("work"))
    # runc 1.1 only names CRIU's log, and later ones quote its errors.
    is_quoted = b"version 1.1." not in subprocess.check_output([RUNC, "--version"]).split(b"\n")[0]
    errors = log if is_quoted else rig.path("work/restore.log")
    assert "a mount at /volume/inner, and there is none" in errors.read_text()


@pytest.mark.parametrize("option", ["", "--mntns-compat-mode"], ids=["new", "old-kernel"])
def test_no_later_batch_gets_the_inode_number_of_one_that_was_saved(rig, option):
    need(RUNC)
    bundle, log = rig.path("bundle"), rig.new_log()
    make_bundle(bundle, script("jobs", "holding_batches"), {})
    _, criu = rig.wrap_criu(f'[[ $1 != restore ]] || set -- "$@" {option}')
    runc = RuncContainer(bundle, BUILD, log, rig.environment({"CKPT_CRIU": criu}, None))
    rig.callback(runc.delete)
    job = rig.adopt(runc.start("run"), log)
    wait_until(lambda: job.lines("ready"), "the job")
    runc("checkpoint", "--image-path", rig.path())
    job.reap()
    rig.adopt(runc.start("restore", "--image-path", rig.path()), log).check()


def test_a_pod_is_saved_at_its_stop_signal_and_others_start_from_that(rig):
    """As containerd would call the wrapper, on a node without an API server."""
    need(RUNC)
    log, volume, tenants = rig.new_log(), rig.path("volume"), rig.path("tenants.json")
    volume.mkdir()
    tenants.write_text(json.dumps({"*": {"locations": [str(rig.path("store"))]}}))
    env = rig.environment({"CKPT_TENANTS": tenants, "CKPT_RUNC": RUNC}, None)

    def wrapper(*arguments):
        command = [BUILD / "libexec/ckpt/bin/ckpt-runtime", "--root", rig.path("runc"), *arguments]
        with log.open("a") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            subprocess.run(command, env=env, check=True, timeout=120, **streams)

    def start(name, wish, value):
        bundle = rig.path(name)
        make_bundle(bundle, JOB, {"/volume": volume})
        # A snapshot holds what the job writes to its root only if that is an overlay.
        (bundle / "rootfs").rename(bundle / "lower")
        for layer in ("rootfs", "upper", "work"):
            (bundle / layer).mkdir()
        layers = ",".join(f"{layer}dir={bundle / layer}" for layer in ("lower", "upper", "work"))
        root = bundle / "rootfs"
        subprocess.run(["mount", "-t", "overlay", "-o", layers, "overlay", root], check=True)
        rig.callback(subprocess.run, ["umount", "--lazy", root], check=True)
        spec = json.loads((bundle / "config.json").read_text())
        facts = {"sandbox-namespace": "team", "container-name": "main"}
        spec["annotations"] = {f"io.kubernetes.cri.{key}": fact for key, fact in facts.items()}
        spec["annotations"][f"ckpt/{wish}"] = value
        (bundle / "config.json").write_text(json.dumps(spec))
        rig.callback(wrapper, "delete", "--force", name)
        rig.callback(lambda: print((bundle / "ckpt.log").read_text()))
        wrapper("create", "--bundle", bundle, "--pid-file", bundle / "pid", name)
        wrapper("start", name)
        return rig.adopt(int((bundle / "pid").read_text()), log)

    def evict(job, name):
        wrapper("kill", name, "15")
        said = rig.path(name) / "ckpt.log"
        wait_until(lambda: "the series ends" in said.read_text(), "the last snapshot", 300)
        assert "has its last snapshot" in said.read_text()
        job.reap()

    first, second, third = (f"{unique_name()}-{number}" for number in range(3))
    job = start(first, "continue", "run1")
    wait_until(lambda: job.lines("ready") or not job.alive(), "the job", 400)
    Path(f"/proc/{job.pid}/root/tmp/compiled").write_text("kernels")
    evict(job, first)
    job = start(second, "continue", "run1")
    job.check()
    assert Path(f"/proc/{job.pid}/root/tmp/compiled").read_text() == "kernels"
    evict(job, second)
    start(third, "restore-from", "run1.main").check()
    assert len(job.lines("ready")) == 1 and "ckpt:" not in log.read_text()
    saved = rig.ckpt("inspect", rig.path("store/run1.main"))
    assert saved["engine"] == ("stream" if REAL_GPU else "none")

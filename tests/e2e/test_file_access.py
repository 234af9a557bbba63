"""A file comes back open to those whom it was open to, and to nobody else."""

import os
import shutil
import struct
import subprocess

import pytest

pytestmark = pytest.mark.job_size("small")

ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
CAP_NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


def acl_for(user, rights=6):
    """As `setfacl -m u:USER:RIGHTS` makes it of a file that only its owner can use."""
    entries = [(0x01, rights, -1), (0x02, rights, user), (0x04, 0, -1), (0x10, rights, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *e) for e in [*entries, (32, 0, -1)])


def access_of(*paths):
    def of(path):
        status, names = path.stat(), sorted(os.listxattr(path))
        attributes = tuple((name, os.getxattr(path, name)) for name in names)
        return status.st_mode, status.st_uid, status.st_gid, attributes

    return {path: of(path) for path in paths}


@pytest.fixture
def run(rig):
    top = rig.path("closed/run")
    (top / "shared").mkdir(parents=True)
    for name in ("secret", "plain", "ping", "shared/plain"):
        (top / name).write_text(name)
    os.mkfifo(top / "fifo")
    for name in ("secret", "fifo"):
        os.setxattr(top / name, ACL, acl_for(1234))
    os.setxattr(top / "secret", "user.origin", b"\0\xff\\x41")
    os.setxattr(top / "ping", "security.capability", CAP_NET_RAW)
    for name in (ACL, DEFAULT_ACL):
        os.setxattr(top / "shared", name, acl_for(1234, 7))
    os.chown(top.parent, 1234, 2345)
    top.parent.chmod(0o750)
    return top


def test_attributes_come_back_and_none_is_inherited(rig, run):
    paths = [run.parent, run, *run.rglob("*")]
    job, before = rig.job(gpu=0), access_of(*paths)
    rig.stop(job, "--files", run)
    shutil.rmtree(run.parent)
    os.setxattr(rig.root, DEFAULT_ACL, acl_for(4321, 7))
    rig.restore()
    assert access_of(*paths) == before


def test_another_acl_is_a_difference_and_a_failed_restore_puts_it_back(rig, run):
    paths = list(run.rglob("*"))
    job, before = rig.job(gpu=0), access_of(*paths)
    rig.stop(job, "--files", run)
    os.setxattr(run / "secret", ACL, acl_for(4321))
    os.setxattr(run / "shared", DEFAULT_ACL, acl_for(4321, 7))
    changed = access_of(*paths)
    rig.restore(code=3).says("secret differs", "shared differs")
    rig.restore("--restore-files", "--signal", "RTMIN+9", code=1)
    assert access_of(*paths) == changed
    rig.restore("--restore-files")
    assert access_of(*paths) == before


def test_a_file_that_is_rewritten_in_place_and_its_copy_keep_their_acl(rig, run):
    path = run / "secret"
    job, before = rig.python("writing", path, "none"), access_of(path)
    rig.stop(job, "--files", run)
    path.write_text("later")
    (moved,) = rig.restore("--restore-files")["moved_aside"]
    assert set(access_of(path, rig.path(moved["to"])).values()) == set(before.values())


def test_a_file_is_not_put_where_its_acl_cannot_be_kept(rig, run):
    job = rig.job(gpu=0)
    rig.stop(job, "--files", run / "secret")
    subprocess.run(["mount", "-t", "ramfs", "none", run], check=True)
    rig.callback(subprocess.run, ["umount", "--lazy", run], check=True)
    rig.restore(code=3).says(ACL, "cannot keep")
    assert os.listdir(run) == []


def test_dev_shm_keeps_its_acls(rig):
    directory = rig.spool / "work"
    directory.mkdir()
    path = directory / "tensor"
    path.write_text("secret")
    os.setxattr(path, ACL, acl_for(1234))
    os.setxattr(directory, ACL, acl_for(1234, 7))
    job = rig.python("holding", path, prefix=["env", f"--chdir={directory}"])
    before = access_of(directory, path)
    rig.stop(job)
    shutil.rmtree(directory)
    rig.restore()
    assert access_of(directory, path) == before


def test_a_snapshot_inherits_no_acl(rig):
    job = rig.job(gpu=0)
    os.setxattr(rig.root, DEFAULT_ACL, acl_for(4321, 7))
    rig.save(job)
    for path in [rig.path(), *rig.path().iterdir()]:
        assert path.stat().st_mode & 0o077 == 0
        assert not {ACL, DEFAULT_ACL} & set(os.listxattr(path))

"""What a container from a snapshot must not take over from its original, or from another tenant."""

import concurrent.futures
import contextlib
import http.server
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from harness import descendants, unique_name, wait_until
from rig import REAL_GPU, SOURCE, taken_early
from test_compatibility import RELEASE
from test_containers import HELPERS, JOB, WRITER, Container

pytestmark = pytest.mark.skipif(REAL_GPU, reason="mocks the driver's mounts")


def warm(rig, container):
    rig.ckpt("save", "--pid", container.start().pid, "--to", rig.path("team/warm"))
    return container


def rewrite(path, text):
    """Leaves the size and the time as they were, as a reproducible build does."""
    status = path.stat()
    assert len(text) == status.st_size
    path.write_text(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_volumes_file_is_compared_by_its_content(rig, image):
    def with_volume(name):
        volume = rig.path(f"volume-{name}")
        volume.mkdir()
        (volume / "weights").write_text("old")
        (volume / "log").write_text(name)
        container = Container(rig, image, name, f"exec 3</data/weights 4>>/data/log; exec {JOB}")
        container.bind(volume, "/data")
        return container

    original = warm(rig, with_volume("one"))
    with_volume("same").start_from("warm").check()
    copy = with_volume("other")
    rewrite(rig.path("volume-other/weights"), "new")
    assert "/data/weights, which has changed" in copy.start_from("warm", code=1).log.read_text()
    copy.spec["annotations"]["ckpt/allow"] = "not-encrypted"
    assert "ckpt/allow" in copy.start_from("warm", code=1).log.read_text()
    copy.spec["annotations"]["ckpt/allow"] = "file-changed"
    copy.start_from("warm").check()

    original.delete()
    rewrite(rig.path("volume-one/weights"), "new")
    assert "file-changed" in rig.restore(source=rig.path("team/warm"), code=3).ids


def test_a_file_in_the_hosts_shared_memory_is_compared_too(rig, image):
    def sharing(name):
        container = Container(rig, image, name, f"exec 3<{file}; exec {JOB}")
        (mount,) = (one for one in container.spec["mounts"] if one["destination"] == "/dev/shm")
        mount["source"] = "/dev/shm"
        return container

    file = Path(f"/dev/shm/{unique_name()}")
    file.write_text("old")
    rig.callback(file.unlink)
    warm(rig, sharing("one"))
    sharing("same").start_from("warm").check()
    rewrite(file, "new")
    assert "has changed" in sharing("other").start_from("warm", code=1).log.read_text()


@pytest.mark.skipif(not RELEASE.exists(), reason="run tools/setup/build-release.sh")
def test_a_snapshot_of_the_release_starts_a_container(rig, image):
    """It has no digests, and fewer terms."""
    original = Container(rig, image, "one", WRITER).start()
    save = [RELEASE / "bin/ckpt", "save", "--pid", original.pid, "--to", rig.path("team/warm")]
    subprocess.run(list(map(str, save)), env=rig.environment(None, None), check=True)
    Container(rig, image, "two", WRITER).start_from("warm").check()


def test_a_new_image_under_the_old_name_is_refused(rig, image):
    """The job has read the file that differs, and closed it."""
    script = f"read -r code </etc/shipped; exec {JOB}"
    warm(rig, Container(rig, image, "one", script))
    rebuilt = rig.path("rebuilt")
    shutil.copytree(image / "root", rebuilt / "root", symlinks=True)
    Container(rig, rebuilt, "same", script).start_from("warm").delete()
    rewrite(rebuilt / "root/etc/shipped", "of the IMAGE\n")
    copy = Container(rig, rebuilt, "other", script).start_from("warm", code=1)
    assert "another image" in copy.log.read_text()


def without_overlay(container, image):
    shutil.copytree(image / "root", container.bundle / "plain", symlinks=True)
    container.spec["root"]["path"] = "plain"
    return container


@pytest.mark.parametrize("version", [":latest", "@sha256:" + "0" * 64], ids=["tag", "digest"])
def test_changes_to_a_root_that_is_no_overlay_are_not_lost_silently(rig, image, version):
    def in_directory(name):
        container = Container(rig, image, name, f"echo mine >/etc/shipped; exec {JOB}")
        container.spec["annotations"]["io.kubernetes.cri.image-name"] = "localhost/job" + version
        return without_overlay(container, image)

    warm(rig, in_directory("one"))
    copy = in_directory("two")
    assert "other files" in copy.start_from("warm", code=1).log.read_text()
    (copy.bundle / "plain/etc/shipped").write_text("mine\n")
    copy.start_from("warm").check()


@pytest.mark.parametrize(("old", "new"), [(900, 300), (300, None)])
def test_a_copy_has_its_own_oom_score(rig, image, old, new):
    script = f"sleep 600 & sleep 601 & echo 1000 >/proc/$!/oom_score_adj; exec {JOB}"
    original = Container(rig, image, "one", script)
    original.spec["process"]["oomScoreAdj"] = old
    warm(rig, original)
    copy = Container(rig, image, "two", script)
    copy.spec["process"]["oomScoreAdj"] = new
    scores = [
        int(Path(f"/proc/{pid}/oom_score_adj").read_text())
        for pid in descendants(copy.start_from("warm").pid)
    ]
    wanted = new or int(Path("/proc/self/oom_score_adj").read_text())
    assert sorted(scores) == [wanted, wanted, 1000]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_copy_has_its_own_cpus(rig, image):
    def on_cpus(name, cpus):
        container = Container(rig, image, name)
        container.spec["linux"]["resources"]["cpu"] = {"cpus": ",".join(map(str, cpus))}
        return container

    first, second = sorted(os.sched_getaffinity(0))[:2]
    warm(rig, on_cpus("one", [first]))
    for name, cpus in (("more", {first, second}), ("other", {second})):
        assert os.sched_getaffinity(on_cpus(name, cpus).start_from("warm").pid) == cpus


def test_a_process_from_exec_is_refused_unless_it_ends_as_a_probe_does(rig, image):
    container = Container(rig, image, "one").start()
    for seconds, code in ((2, 0), (600, 3)):
        options = ["--detach", "--pid-file", rig.path("visitor")]
        container.runc("exec", *options, container.id, "sleep", seconds)
        rig.adopt(int(rig.path("visitor").read_text()), container.log)
        save = ["save", "--force", "--pid", container.pid, "--to", rig.path()]
        assert ("stray-helper" in rig.ckpt(*save, code=code).ids) == (code != 0)
    rig.ckpt(*save, "--allow", "stray-helper")


def test_a_copy_has_all_its_own_variables_and_no_others(rig, image):
    def values_of(container):
        script = (
            "import json, ckpt, ckpt._identity as i; read = i._identity_of;"
            f"i._identity_of = lambda _: read('{container.pid}'); print(json.dumps(ckpt.values()))"
        )
        path = {"PYTHONPATH": SOURCE / "tools/python"}
        values = json.loads(subprocess.check_output([sys.executable, "-Bc", script], env=path))
        return {key: value for key, value in values.items() if not key.startswith("CKPT_")}

    warm(rig, Container(rig, image, "one"))
    awkward = {"CERT": "a\nB=c\\x41\r\n", "TAB": "\t", "odd:name": "é", "BIG": "x" * 100_000}
    for name, variables in (
        ("two", {"CERT": "one line", "ONLY_HERE": "1"}),
        ("three", awkward | {"LAST": "c:\\x41"}),
    ):
        copy = Container(rig, image, name)
        copy.spec["process"]["env"] += [f"{key}={value}" for key, value in variables.items()]
        copy.spec["annotations"]["ckpt/values"] = ",".join(["NAME", *variables])
        wanted = dict(entry.split("=", 1) for entry in copy.spec["process"]["env"])
        assert values_of(copy.start_from("warm")) == wanted
        rig.ckpt("save", "--force", "--pid", copy.pid, "--to", rig.path("team/warm"))


def test_a_copy_with_other_variables_is_refused_but_for_those_that_are_its_own(rig, image):
    def having(name, **variables):
        container = Container(rig, image, name)
        container.spec["process"]["env"] += [f"{key}={value}" for key, value in variables.items()]
        return container

    def link(service, address):
        port = {f"{service}_PORT": f"tcp://{address}:80", f"{service}_PORT_80_TCP_ADDR": address}
        return port | {f"{service}_SERVICE_HOST": address, f"{service}_SERVICE_PORT": "80"}

    usual = {"MODEL": "A", "DB_SERVICE_HOST": "db", "DB_PORT": "1"}
    usual |= {"OLD_PORTFOLIO": "A", "OLD_PORT_NAME": "A"}
    warm(rig, having("one", HOSTNAME="one", **usual, **link("OLD", "10.0.0.1")))
    having("same", HOSTNAME="two", **usual, **link("NEW_PORTAL", "10.0.0.2")).start_from("warm")
    changed = {"MODEL": "B", "DB_SERVICE_HOST": "db2", "OLD_PORTFOLIO": "B", "EXTRA": ""}
    other = having("other", **changed, **link("OLD", "10.0.0.1")).start_from("warm", code=1)
    named = re.findall(r"of the variable (\w+)", other.log.read_text())
    assert set(named) == {*usual, "EXTRA"}


def wishing(rig, image, name, wishes, model="A", script=f"exec {JOB}"):
    pod = Container(rig, image, name, script)
    pod.spec["process"]["env"].append(f"MODEL={model}")
    pod.spec["annotations"]["io.kubernetes.cri.container-name"] = "main"
    pod.spec["annotations"] |= {f"ckpt/{key}": value for key, value in wishes.items()}
    return pod


def told(pod):
    """What would also be its Events."""
    return (pod.bundle / "ckpt.log").read_text()


def test_a_warm_start_takes_only_a_snapshot_that_fits(rig, image):
    def start(name, model="A"):
        return wishing(rig, image, name, {"warm": "llama"}, model).start_as_pod()

    first = start("one")
    wait_until(lambda: "ready on the GPU" in first.log.read_text(), "the job")
    series = Path(re.search(r"saved to (\S+) yet", told(first))[1])
    rig.ckpt("save", "--pid", first.pid, "--to", series / "snap-000001")
    assert "ColdStart" in told(start("other", "B"))
    assert "Restored" in told(start("same"))
    rig.set("driver", "999.1")
    assert re.search("ColdStart.*999.1", told(start("later")))
    assert list(series.iterdir()) == []


def test_a_job_that_cannot_be_continued_or_saved_keeps_its_series(rig, image):
    def pod(name, model="A"):
        script = f"trap 'echo ends by itself; exit' INT; {JOB} & while sleep 0.1; do :; done"
        return wishing(rig, image, name, {"continue": "run1"}, model, script)

    def stop(container):
        pid = container.pid
        container.runc("kill", container.id, 2, program=HELPERS / "ckpt-runtime")
        wait_until(lambda: not descendants(pid)[1:], "the container's end", 120)
        os.waitpid(pid, 0)

    first = pod("one").start_as_pod()
    wait_until(lambda: "ready on the GPU" in first.log.read_text(), "the job")
    stop(first)
    assert "variable MODEL" in pod("other", "B").start_as_pod(code=1).log.read_text()
    second = pod("two").start_as_pod()
    rig.set("state", 3)
    stop(second)
    wait_until(lambda: "NotSaved" in told(second), "the minder's end")
    assert "ends by itself" in second.log.read_text()
    assert len(rig.ckpt("list", rig.path("team/run1.main"))["snapshots"]) == 1


def test_a_job_that_has_finished_is_not_continued_though_its_pod_has_gone(rig, image):
    def start(name):
        script = f"trap 'exit 0' INT; {JOB} & while sleep 0.1; do :; done"
        return wishing(rig, image, name, {"continue": "run1", "every": "1s"}, script=script)

    first = start("one").start_as_pod()
    wait_until(lambda: "Saved:" in told(first), "a snapshot", 120)
    pid = first.pid
    os.kill(pid, signal.SIGINT)
    wait_until(lambda: "the series ends" in told(first), "the minder's end", 120)
    os.waitpid(pid, 0)
    assert "ColdStart" in told(start("two").start_as_pod())


@pytest.fixture
def objects():
    """Of the API server, by their paths."""
    return {}


@pytest.fixture
def empty_cluster(rig, objects):
    """An API server with no object yet. Gives its address, and the paths that were asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path not in objects:
                return self.send_error(404)
            self.send_response(200)
            self.end_headers()
            return self.wfile.write(json.dumps(objects[self.path]).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"127.0.0.1:{server.server_port}"
        rig.path("api").mkdir()
        rig.path("api/address").write_text(f"http://{address}")
        yield address, asked
        server.shutdown()


@pytest.mark.parametrize(
    ("policy", "ending"),
    [("Failed", "the job has finished"), ("TerminatingOrFailed", "there is no last snapshot")],
)
def test_a_job_that_exits_during_its_last_save_has_finished_unless_it_is_replaced(
    rig, image, objects, empty_cluster, policy, ending
):
    script = f"trap 'exit 0' USR2; {JOB} & while sleep 0.1; do :; done"
    pod = wishing(rig, image, "one", {"continue": "run1"}, script=script)
    # The node notes each use of a series by its namespace, and all tests share the node.
    name = unique_name()
    rig.callback(shutil.rmtree, f"/var/lib/ckpt-node/uses/{name}", ignore_errors=True)
    for key in ("namespace", "name", "uid"):
        pod.spec["annotations"][f"io.kubernetes.cri.sandbox-{key}"] = name
    owner = {"controller": True, "apiVersion": "batch/v1", "kind": "Job", "name": "train"}
    end = {"state": {"terminated": {"containerID": pod.id, "exitCode": 0}}}
    objects[f"/apis/batch/v1/namespaces/{name}/jobs/train"] = {
        "spec": {"podReplacementPolicy": policy}
    }
    objects[f"/api/v1/namespaces/{name}/pods/{name}"] = {
        "metadata": {"uid": name, "ownerReferences": [owner]},
        "status": {"containerStatuses": [end]},
    }
    pid = pod.start_as_pod().pid
    wait_until(lambda: "ready on the GPU" in pod.log.read_text(), "the job")
    rig.set("busy")
    pod.runc("kill", pod.id, 15, program=HELPERS / "ckpt-runtime")
    wait_until(lambda: "Lock" in rig.driver_calls(), "the last save", 120)
    os.kill(pid, signal.SIGUSR2)
    os.waitpid(pid, 0)
    wait_until(lambda: re.search("the series ends|NotSaved", told(pod)), "the minder's end", 120)
    assert ending in told(pod)


def test_a_pod_whose_revision_is_unknown_takes_no_warm_snapshot(rig, image, empty_cluster):
    pod = wishing(rig, image, "one", {"warm": "llama"}).start_as_pod()
    assert re.search("ColdStart.*which pod this is", told(pod))


def test_which_pods_of_an_indexed_job_are_saved_together(rig, image, empty_cluster, objects):
    """A group shows by its refusal, since the Job will not start pod 2 again."""

    def start(name, index, code=0, parallelism=3, role="containers", **wishes):
        objects[f"/apis/batch/v1/namespaces/{space}/jobs/train"] = {
            "spec": {"completionMode": "Indexed", "completions": 3, "parallelism": parallelism},
            "status": {"completedIndexes": "2"},
        }
        owner = {"controller": True, "apiVersion": "batch/v1", "kind": "Job", "name": "train"}
        labels = {"batch.kubernetes.io/job-completion-index": str(index)}
        objects[f"/api/v1/namespaces/{space}/pods/pod"] = {
            "metadata": {"uid": "1", "labels": labels, "ownerReferences": [owner]},
            "spec": {role: [{"name": "main"}]},
        }
        wishes["continue"] = name
        pod = wishing(rig, image, f"{name}-{index}", wishes, script="exec sleep 600")
        facts = {"sandbox-namespace": space, "sandbox-name": "pod", "sandbox-uid": "1"}
        pod.spec["annotations"] |= {f"io.kubernetes.cri.{k}": v for k, v in facts.items()}
        pod.start_as_pod(code=code)
        objects.clear()
        pod.delete()
        wait_until(lambda: code or "the series ends" in told(pod), "the minder's end", 120)
        return told(pod)

    space = unique_name()
    rig.callback(shutil.rmtree, f"/var/lib/ckpt-node/uses/{space}", ignore_errors=True)
    assert re.search("Refused.*only be continued together.*ckpt/group", start("together", 0, 3))
    start("items", 0, parallelism=2)
    start("init", 0, role="initContainers")
    start("apart", 0, group="false")
    assert "SavedAlone" in start("apart", 1)
    series = {path.name for path in rig.path(space).iterdir()}
    assert series == {"items.main.0", "init.main.0", "apart.main.0", "apart.main.1"}


def test_a_spoilt_register_of_uses_leads_to_no_other_address(rig, empty_cluster):
    address, asked = empty_cluster
    tenants = rig.path("tenants.json")
    tenants.write_text(json.dumps({"*": {"locations": [str(rig.path("team"))]}}))
    owners = [f"@{address}/elsewhere", "/apis/batch/v1/namespaces/team/jobs/train"]
    use = {"series": "run1.main", "owners": owners, "bundle": "", "time": 0}
    rig.path("team").mkdir()
    rig.path("team/.ckpt-pods").write_text(json.dumps([use]))
    sweep = [HELPERS / "ckpt-runtime", "sweep", "team", "7d"]
    subprocess.run(sweep, env=rig.environment({"CKPT_TENANTS": tenants}, None), check=True)
    assert asked == owners[1:]


def test_a_namespace_can_do_without_the_cache(rig, image):
    entry = {"locations": [str(rig.path("team"))], "env": {"CKPT_CACHE_SNAPSHOTS": ""}}
    rig.path("tenants.json").write_text(json.dumps({"team": entry}))
    warm(rig, Container(rig, image, "one"))
    Container(rig, image, "two").start_from("warm").check()


def test_a_job_is_not_continued_from_a_place_that_only_one_node_sees(rig, image):
    entry = {"locations": ["/var/lib/ckpt-pods/{namespace}"]}
    rig.path("tenants.json").write_text(json.dumps({"team": entry}))
    pod = wishing(rig, image, "pod", {"continue": "run1"}).start_as_pod(code=3)
    assert re.search("Refused.*all nodes share", told(pod)) and pod.state() == {}


def test_a_job_whose_root_is_no_overlay_starts_only_if_it_could_be_continued(rig, image):
    rig.path("hosts").write_text("127.0.0.1 localhost\n")

    def pod(name, is_read_only=True):
        container = without_overlay(wishing(rig, image, name, {"continue": "run1"}), image)
        container.spec["root"]["readonly"] = is_read_only
        # The image lacks that file, so the runtime makes it in the root.
        container.bind(rig.path("hosts"), "/etc/hosts")
        return container

    writer = pod("writer", is_read_only=False).start_as_pod(code=3)
    assert re.search("Refused.*no overlay", told(writer)) and writer.state() == {}

    first = pod("one").start_as_pod()
    wait_until(lambda: "ready on the GPU" in first.log.read_text(), "the job")
    pid = first.pid
    first.runc("kill", first.id, 15, program=HELPERS / "ckpt-runtime")
    wait_until(lambda: "the series ends" in told(first), "the last snapshot")
    os.waitpid(pid, 0)
    second = pod("two").start_as_pod()
    assert "Restored" in told(second)
    second.check()


def test_a_slip_in_an_annotation_is_refused(rig, image):
    for number, (wishes, cause) in enumerate(
        (
            ({"warm": "a", "continue": "a"}, "exclude each other"),
            ({"every": "10m"}, "only with ckpt/continue"),
            ({"continue": "a", "group": "no"}, "Give true or false"),
            ({"continue": "a", "on-failure": "cold-start"}, "only with ckpt/restore-from"),
            ({"continue": "a", "every": "often"}, "Give a duration"),
            ({"continue": "../other/a"}, "Give a name"),
            ({"warm": "a" * 64}, "Give a name"),
        )
    ):
        pod = wishing(rig, image, f"pod-{number}", wishes).start_as_pod(code=2)
        assert re.search(f"Refused.*{cause}", told(pod)) and pod.state() == {}


def test_a_container_is_not_restored_beside_itself(rig, image):
    original = warm(rig, Container(rig, image, "one"))
    pid, snapshot = original.pid, rig.path("team/warm")
    logs = ["--stdout", original.log, "--stderr", original.log]

    def restore(*options):
        outcome = rig.restore(*logs, *options, source=snapshot, code=None)
        if outcome.code == 0:
            rig.adopt(outcome["pid"], original.log)
        return outcome

    for options in ([], ["--clone"], ["--netns", f"/proc/{pid}/ns/net"], ["--restore-files"]):
        assert "job-running" in restore(*options).ids
    original.check()
    Container(rig, image, "two").start_from("warm")
    os.kill(pid, 9)
    os.waitpid(pid, 0)
    assert restore().code == 0
    assert "job-running" in restore().ids


@contextlib.contextmanager
def scope_that_ends_when_empty(groups, limit_file, limit):
    """As systemd, which removes a scope's cgroups once the last process has left them."""
    is_over = threading.Event()

    def watch():
        def is_started():
            with contextlib.suppress(OSError):
                return int(limit_file.read_text().replace("max", "0")) == limit
            return is_over.is_set()

        # runc sets the limits after it has put its `criu` in the scope.
        wait_until(is_started, "the scope", 120, 0.001)
        members = limit_file.with_name("cgroup.procs")
        while members.read_text():
            if is_over.wait(0.001):
                return
        for group in groups.values():
            with contextlib.suppress(OSError):
                group.rmdir()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            yield
        finally:
            is_over.set()
        watching.result()


def cgroups_called(name, table):
    """By controller, below those that `table` has. With version 2 runc makes a sibling."""
    rows = [line.split(":", 2)[1:] for line in table.splitlines()]
    top = Path("/sys/fs/cgroup")
    if len(rows) == 1:
        return {"memory": top / Path(rows[0][1][1:]).parent / name}
    return {kind: top / kind.removeprefix("name=") / path[1:] / name for kind, path in rows if kind}


def test_a_copy_keeps_the_limits_of_a_scope_that_ends_when_it_is_empty(rig, image):
    original = Container(rig, image, "one")
    original.spec["linux"]["resources"]["memory"] = {"limit": 900 << 20}
    fuse = {"allow": True, "type": "c", "major": 10, "minor": 229, "access": "rw"}
    original.spec["linux"]["resources"]["devices"].append(fuse)
    warm(rig, original)
    copy = Container(rig, image, "two")
    copy.spec["linux"]["resources"]["memory"] = {"limit": 500 << 20}
    groups = cgroups_called(copy.id, Path("/proc/self/cgroup").read_text())
    limit = groups["memory"] / ("memory.limit_in_bytes" if len(groups) > 1 else "memory.max")
    with scope_that_ends_when_empty(groups, limit, 500 << 20):
        copy.start_from("warm").check()
    assert int(limit.read_text()) == 500 << 20
    assert (groups["memory"] / "cgroup.procs").read_text().split() == [str(copy.pid)]
    if "devices" in groups:
        allowed = (groups["devices"] / "devices.list").read_text()
        assert "10:229" not in allowed and "a *:*" not in allowed


@pytest.mark.parametrize("libc", ["new", "old", "musl", "none"])
def test_the_tracker_goes_only_into_an_image_that_can_load_it(rig, image, libc):
    pod = Container(rig, image, "one", "echo preload=$LD_PRELOAD.; exec sleep 600")
    glibc = pod.bundle / "rootfs/lib/x86_64-linux-gnu/libc.so.6"
    if libc == "old":
        glibc.write_bytes(glibc.read_bytes().replace(b"GLIBC_2.34\0", b"GLIBC_2.33\0"))
    elif libc == "musl":
        (pod.bundle / "rootfs/lib/ld-musl-x86_64.so.1").touch()
    elif libc == "none":
        glibc.unlink()
    pod.spec["annotations"]["ckpt/track"] = "true"
    pod.start_as_pod()
    wait_until(lambda: "preload=" in pod.log.read_text(), "the pod")
    is_said = "without the tracker" in (pod.bundle / "ckpt.log").read_text()
    assert ("preload=." in pod.log.read_text()) == is_said == (libc != "new")


def test_a_tracked_pod_comes_back_where_the_gpu_is_filled_early(rig, image):
    def pod(name):
        container = Container(rig, image, name, "exec sample_job --gpu-mem 60M --host-mem 1M")
        container.spec["annotations"]["ckpt/track"] = "true"
        return container

    rig.set("total", 1 << 30)
    original = pod("one").start_as_pod()
    wait_until(lambda: "ready on the GPU" in original.log.read_text(), "the job")
    rig.ckpt("save", "--pid", original.pid, "--to", rig.path("team/warm"))
    pod("two").start_from("warm").check()
    original.delete()
    flags = ["--stdout", original.log, "--stderr", original.log, "--pidfile", rig.path("pid")]
    said = rig.restore_once_filled(*flags, source=rig.path("team/warm"))
    restored = rig.adopt(int(rig.path("pid").read_text()), original.log)
    assert sum(taken_early(said)) > 40, said
    original.check(restored.pid)


def test_no_spelling_of_a_location_leaves_the_tenant(rig, image):
    locations = [str(rig.path("team")), "s3://bucket/team", "tcp://127.0.0.1:1/team"]
    settings = {"locations": locations, "env": {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}}
    settings["env"]["AWS_EC2_METADATA_DISABLED"] = "true"
    rig.path("tenants.json").write_text(json.dumps({"team": settings}))
    original = Container(rig, image, "one").start()
    rig.ckpt("save", "--pid", original.pid, "--to", rig.path("other/warm"))
    rig.path("team/files").mkdir(parents=True)
    for file in rig.path("other/warm").iterdir():
        rig.path(f"team/files/{file.name}").symlink_to(file)
    links = {"link": "../other", "direct": "../other/warm", "loop": "loop", "later": "../absent"}
    for name, target in (links | {"chain": "missing/../link/warm"}).items():
        rig.path(f"team/{name}").symlink_to(target)
    copy = Container(rig, image, "nosy")
    for location in (
        *("missing/../link/warm", "loop/../link/warm", "x" * 300 + "/../link/warm", "chain"),
        *("direct /", ".. /", "missing/../direct\0", "later/warm", "files"),
        *("s3://bucket/team/../other", "s3://bucket/team/..\\other", "s3://bucket/team-b/warm"),
        *("tcp://127.0.0.1:1/team./../other", "tcp://127.0.0.1:1/teams"),
    ):
        copy.log.write_text("")
        assert "not among the locations" in copy.start_from(location, code=3).log.read_text()


def test_a_slip_in_the_tenants_file_never_turns_encryption_off(rig, image):
    rig.ckpt("keygen", rig.path("key"))
    pod = Container(rig, image, "one")
    pod.spec["annotations"]["io.kubernetes.cri.sandbox-namespace"] = "team"
    pod.start()
    tenants, key = rig.path("tenants.json"), json.dumps(str(rig.path("key")))
    good = (
        '{"*": {"locations": ["/a/{namespace}"]},\n'
        f'"team": {{"locations": ["/b"], "env": {{"CKPT_ENCRYPT_KEY": {key}, "TZ": "secret"}}}}}}'
    )

    def checkpoint(content, code):
        tenants.write_bytes(content.encode() if isinstance(content, str) else content)
        pod.log.write_text("")
        options = {"program": HELPERS / "ckpt-runtime", "env": {"CKPT_TENANTS": tenants}}
        verb = ["checkpoint", "--leave-running", "--image-path", rig.path(), pod.id]
        pod.runc(*verb, code=code, **options)
        return pod.log.read_text()

    for content, cause in (
        (good.replace('"env"', '"evn"'), '"evn"'),
        (good.replace('"team"', '"taem"'), '"taem"'),
        (good.replace('"team"', '"Team "'), "name of a namespace"),
        (good.replace("CKPT_ENCRYPT_KEY", "CKPT_ENCRYPTION_KEY"), "CKPT_ENCRYPTION_KEY"),
        (good.replace("CKPT_ENCRYPT_KEY", "cpkt_encyrpt_key"), "cpkt_encyrpt_key"),
        (good.replace(key, '" "'), "blank"),
        (good.replace(key, "null"), "not a string"),
        (good.replace("{namespace}", "{namespce}"), "braces"),
        (good[:-1] + ', "team": {}}', "twice"),
        (good[:-1] + ",}", "line 2, after a trailing comma"),
        (good[:-1], "too soon"),
        ("// ours\n" + good, "comment"),
        (good.encode("utf-16"), "UTF-8"),
        ("", "empty"),
    ):
        said = checkpoint(content, 3)
        assert cause in said and "secret" not in said
        assert not rig.path().exists()
    checkpoint("\ufeff" + good.replace("\n", "\r\n") + "\r\n", 0)
    assert rig.ckpt("verify", rig.path(), code=3).ids[0] == "key-needed"


def test_the_kubelet_gets_no_checkpoint_of_a_namespace_with_a_key(rig, image):
    """containerd would add the root's changes in the clear. This pod is of another RuntimeClass."""
    rig.ckpt("keygen", rig.path("key"))
    tenants = rig.path("tenants.json")
    tenants.write_text(json.dumps({"team": {"env": {"CKPT_ENCRYPT_KEY": str(rig.path("key"))}}}))
    pod = Container(rig, image, "one")
    pod.spec["annotations"] = {
        "io.kubernetes.cri.sandbox-namespace": "team",
        "io.kubernetes.cri.sandbox-id": "0",
    }
    verb = ["checkpoint", "--image-path", rig.path(), "--work-path", rig.path("work"), pod.id]
    pod.start().runc(*verb, env={"CKPT_TENANTS": tenants}, code=1)
    assert "in the clear" in rig.path("work/dump.log").read_text()
    pod.check()


def test_the_tracked_pods_of_a_group_get_no_variable_that_is_for_one_node(
    rig, image, empty_cluster, objects
):
    space = unique_name()
    rig.callback(shutil.rmtree, f"/var/lib/ckpt-node/uses/{space}", ignore_errors=True)
    rig.path("tenants.json").write_text(json.dumps({space: {"locations": [str(rig.path(space))]}}))
    objects[f"/apis/batch/v1/namespaces/{space}/jobs/train"] = {
        "metadata": {"uid": "job"},
        "spec": {"completionMode": "Indexed", "completions": 2, "parallelism": 2},
    }

    def pod_of_job(index, series, **wishes):
        name = f"{series}-{index}"
        owner = {"controller": True, "apiVersion": "batch/v1", "kind": "Job", "name": "train"}
        labels = {"batch.kubernetes.io/job-completion-index": str(index)}
        objects[f"/api/v1/namespaces/{space}/pods/{name}"] = {
            "metadata": {"uid": name, "labels": labels, "ownerReferences": [owner]},
            "spec": {"containers": [{"name": "main"}]},
            "status": {"hostIP": "127.0.0.1"},
        }
        wishes |= {"continue": series, "track": "true"}
        pod = wishing(rig, image, name, wishes, script="exec sleep 600 # vllm serve")
        facts = {"sandbox-namespace": space, "sandbox-name": name, "sandbox-uid": name}
        pod.spec["annotations"] |= {f"io.kubernetes.cri.{k}": v for k, v in facts.items()}
        return pod

    pods = [pod_of_job(0, "apart", group="false"), *(pod_of_job(i, "together") for i in (0, 1))]
    with concurrent.futures.ThreadPoolExecutor(len(pods)) as threads:
        list(threads.map(Container.start_as_pod, pods))
    alone, *together = (pod.output_of("env") for pod in pods)
    for variable in ("NCCL_SOCKET_IFNAME=lo", "VLLM_FLASHINFER_ALLREDUCE_BACKEND=trtllm"):
        assert variable in alone and not any(variable in one for one in together)
    assert all("NCCL_IB_DISABLE=1" in one for one in together)

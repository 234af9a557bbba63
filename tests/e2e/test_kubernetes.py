"""The manifests, the runtime and the plugin on a real one-node cluster. The tests are in order."""

import contextlib
import datetime
import json
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from containers import ENGINES, IMAGE, make_image
from harness import SUPPORT, adopt_orphans, wait_until
from rig import BUILD, REAL_GPU, SOURCE, biggest_pack, flip, need

pytestmark = [
    pytest.mark.skipif(REAL_GPU, reason="mocks the driver's mounts"),
    pytest.mark.xdist_group("cluster"),
    pytest.mark.long,
]

MANIFESTS = SOURCE / "tools/kubernetes"
# Each kubectl takes a tenth of a second of a core.
POLL_SECONDS = 1
SERVER = """
trap 'exit 42' TERM
sample_job --gpu-mem 40M --host-mem 8M &
sleep 30
mkdir /www && head -c 8 /dev/urandom | xxd -p >/www/answer && cp /www/answer /dev/shm
httpd -f -p 8000 -h /www &
while sleep 0.2; do :; done
"""


class Cluster(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        # Not under /var, of which the cluster has its own.
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ckpt-test-")))
        self.gpu, self.store = self.root / "gpu", self.root / "store"
        self.gpu.mkdir()
        announce = f"export -p >{self.root}/env.new; mv {self.root}/env{{.new,}}; sleep 900"
        self._process = subprocess.Popen([SUPPORT / "cluster.sh", "bash", "-c", announce])
        self.callback(self._process.wait, 60)
        self.callback(self._process.terminate)

    def wait_ready(self):
        wait_until(
            lambda: (self.root / "env").exists() or self._process.poll(), "the cluster", 300, 0.1
        )
        self._init = self._process.pid
        for _ in range(2):
            self._init = int(
                Path(f"/proc/{self._init}/task/{self._init}/children").read_text().split()[0]
            )

    def run(self, *command, text=None, code=0):
        enter = [
            "nsenter",
            *"-m -n -p -u".split(),
            "-t",
            self._init,
            "bash",
            "-c",
            f'. {self.root}/env; exec "$@"',
            "-",
        ]
        done = subprocess.run(
            list(map(str, [*enter, *command])),
            input=text,
            capture_output=True,
            text=True,
            timeout=150,
            check=False,
        )
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done.stdout

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", "--namespace=team", *arguments, **options)

    def pods(self, app):
        return json.loads(self.kubectl("get", "pods", f"--selector=app={app}", "-ojson"))["items"]

    def wait_for(self, app, count, what='"type": "Ready", "status": "True"'):
        def found():
            pods = [pod for pod in self.pods(app) if "deletionTimestamp" not in pod["metadata"]]
            for pod in pods:
                ready = [c for c in pod["status"].get("conditions", []) if c["type"] == "Ready"]
                pod["ready"] = [{"type": c["type"], "status": c["status"]} for c in ready]
            return [pod for pod in pods if what in json.dumps(pod)]

        try:
            wait_until(lambda: len(found()) == count, f"{count} of {app}", 120, POLL_SECONDS)
        except TimeoutError as error:
            raise AssertionError(
                self.kubectl("describe", "pods", f"--selector=app={app}")
            ) from error
        return found()

    def template(self, app, image=IMAGE, **annotations):
        places = {
            "gpu": (self.gpu, self.gpu),
            "driver": (BUILD / "sim/libcuda.so.1", "/lib/libcuda.so.1"),
        }
        container = {
            "name": "server",
            "image": image,
            "command": ["sh", "-c", SERVER],
            "env": [{"name": "SIM_GPU_DIR", "value": str(self.gpu)}],
            "readinessProbe": {"httpGet": {"path": "/answer", "port": 8000}, "periodSeconds": 1},
            "volumeMounts": [
                {"name": name, "mountPath": str(to)} for name, (_, to) in places.items()
            ],
        }
        volumes = [
            {"name": name, "hostPath": {"path": str(at)}} for name, (at, _) in places.items()
        ]
        annotations = {f"ckpt/{k.replace('_', '-')}": str(v) for k, v in annotations.items()}
        return {
            "metadata": {
                "name": app,
                "labels": {"app": app},
                "annotations": {"ckpt/track": "true"} | annotations,
            },
            "spec": {"runtimeClassName": "ckpt", "containers": [container], "volumes": volumes},
        }

    def create(self, kind, body):
        version = "v1" if kind == "Pod" else "apps/v1"
        self.kubectl("create", "-f-", text=json.dumps({"apiVersion": version, "kind": kind} | body))

    def answer_of(self, pod):
        return self.run("curl", "-fsS", f"http://{pod['status']['podIP']}:8000/answer")

    def install(self, overlay):
        self.run("kubectl", "apply", "-k", self.root / "manifests" / overlay)
        self.run("kubectl", "rollout", "status", "-nckpt", "daemonset/ckpt", "--timeout=120s")


@pytest.fixture(scope="module")
def cluster():
    need(ENGINES / "bin/kubelet")
    adopt_orphans()
    with Cluster() as made:
        root = made.root
        make_image(BUILD, root / "files", root / "job.tar")
        subprocess.run(
            [MANIFESTS / "build-image.sh", root / "ckpt.tar"],
            env=os.environ | {"CKPT_BUILD": str(BUILD)},
            check=True,
        )
        shutil.copytree(MANIFESTS, root / "manifests")
        simulation = {"LD_LIBRARY_PATH": str(BUILD / "sim"), "SIM_GPU_DIR": str(made.gpu)}
        simulation["CKPT_CACHE_DIR"] = simulation["CKPT_STATE_DIR"] = str(root / "state")
        tenant = {"locations": [f"{made.store}/{{namespace}}"], "env": simulation}
        (root / "manifests/base/tenants.json").write_text(json.dumps({"*": tenant}))
        (root / "kubectl-ckpt").symlink_to(MANIFESTS / "kubectl-ckpt.sh")
        made.wait_ready()
        with (root / "env").open("a") as env:
            env.write(f"PATH=$PATH:{root}\n")
        for archive in ("job.tar", "ckpt.tar"):
            made.run("ctr", "--namespace=k8s.io", "images", "import", root / archive)
        made.run("ctr", "--namespace=k8s.io", "images", "tag", IMAGE, "localhost/job:other")
        made.run("kubectl", "create", "namespace", "team")
        made.install("base")
        made.create("Pod", made.template("original"))
        (made.original,) = made.wait_for("original", 1)
        made.saved = json.loads(
            made.run("kubectl", "ckpt", "save", "team/original", "warm", "--json")
        )
        yield made


def seconds_to_readiness(pod):
    times = {c["type"]: c["lastTransitionTime"] for c in pod["status"]["conditions"]}
    start, end = (
        datetime.datetime.fromisoformat(times[step]) for step in ("PodScheduled", "Ready")
    )
    return (end - start).total_seconds()


def test_a_deployment_scales_out_from_one_warm_pod(cluster, record_property):
    assert cluster.saved["engine"] == "device"
    answer = cluster.answer_of(cluster.original)
    template = cluster.template("copy", restore_from="warm")
    spec = {"replicas": 3, "selector": {"matchLabels": {"app": "copy"}}, "template": template}
    cluster.create("Deployment", {"metadata": {"name": "copy"}, "spec": spec})
    pods = cluster.wait_for("copy", 3)
    record_property(
        "seconds to readiness", list(map(seconds_to_readiness, [cluster.original, *pods]))
    )
    assert [cluster.answer_of(pod) for pod in pods] == [answer] * 3

    names = [pod["metadata"]["name"] for pod in pods]
    cluster.kubectl("delete", "pods", *names[1:])
    assert cluster.answer_of(pods[0]) == answer
    script = "hostname; cat /dev/shm/answer; kill -USR1 $(pidof sample_job)"
    assert cluster.kubectl("exec", names[0], "--", "sh", "-c", script) == f"{names[0]}\n{answer}"
    wait_until(
        lambda: "check passed" in cluster.kubectl("logs", names[0]), "the log", 30, POLL_SECONDS
    )
    cluster.kubectl("exec", names[0], "--", "kill", "1", code=None)
    cluster.wait_for("copy", 1, '"exitCode": 42')
    cluster.kubectl("delete", "deployment/copy")


def test_a_snapshot_that_cannot_be_used_gives_its_reason(cluster):
    for copy in ("team/damaged", "other/warm"):
        shutil.copytree(cluster.store / "team/warm", cluster.store / copy)
    flip(biggest_pack(cluster.store / "team/damaged"), 100_000)
    cases = {
        "is damaged": {"restore_from": "damaged"},
        "another image": {"restore_from": "warm", "image": "localhost/job:other"},
        "not among the locations": {"restore_from": cluster.store / "other/warm"},
        "no snapshot": {"restore_from": "missing"},
    }
    for number, case in enumerate(cases.values()):
        cluster.create("Pod", cluster.template(f"fails-{number}", **case))
        cluster.create("Pod", cluster.template(f"cold-{number}", on_failure="cold-start", **case))
    for number, reason in enumerate(cases):
        cluster.wait_for(f"fails-{number}", 1, "StartError")
        assert reason in cluster.kubectl("describe", f"pod/fails-{number}")
        cluster.kubectl("delete", f"pod/fails-{number}", "--wait=false")
        cluster.wait_for(f"cold-{number}", 1, '"running": {')

        def log(number=number):
            return cluster.kubectl("logs", f"cold-{number}")

        wait_until(lambda: "ready on the GPU" in log(), "a cold start", 30, POLL_SECONDS)
        assert re.search(f"starting cold: .*{reason}", log())
        cluster.kubectl("delete", f"pod/cold-{number}", "--grace-period=1", "--wait=false")


def test_the_kubelets_checkpoint_goes_through_ckpt(cluster):
    url = "https://127.0.0.1:10250/checkpoint/team/original/server"
    (archive,) = json.loads(cluster.run("curl", "-ksS", "--fail-with-body", "-XPOST", url))["items"]
    cluster.run("cp", archive, cluster.root / "checkpoint.tar")
    with tarfile.open(cluster.root / "checkpoint.tar") as files:
        assert "checkpoint/manifest.json" in files.getnames()
    assert cluster.answer_of(cluster.original)


def test_a_tag_that_has_moved_does_not_run_the_old_code(cluster):
    (cluster.root / "files/etc/shipped").write_text("of the IMAGE\n")
    archive = cluster.root / "moved.tar"
    subprocess.run(
        [MANIFESTS / "pack-image.sh", cluster.root / "files", IMAGE, archive], check=True
    )
    cluster.run("ctr", "--namespace=k8s.io", "images", "import", archive)
    cluster.create("Pod", cluster.template("moved", restore_from="warm"))
    cluster.wait_for("moved", 1, "StartError")
    assert "its files differ" in cluster.kubectl("describe", "pod/moved")


def test_the_daemon_set_takes_ckpt_away_again(cluster):
    cluster.kubectl("delete", "pods", "--all", "--grace-period=1")
    cluster.install("remove")
    assert "ckpt" not in cluster.run("ls", "-l", "/opt", "/usr/local/bin", "/etc/containerd/conf.d")
    assert cluster.run("ls", "/etc/ckpt") == ""

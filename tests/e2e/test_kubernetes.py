"""The chart, the runtime and the plugin on a real cluster. The tests are in order."""

import concurrent.futures
import contextlib
import ctypes
import datetime
import functools
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from containers import ENGINES, IMAGE, make_image
from harness import SUPPORT, adopt_orphans, descendants, wait_until
from manual import blocks_of
from minio import MINIO, Minio
from rig import BUILD, REAL_GPU, SOURCE, biggest_pack, flip, need

pytestmark = [
    pytest.mark.skipif(REAL_GPU, reason="mocks the driver's mounts"),
    pytest.mark.xdist_group("cluster"),
    pytest.mark.long,
]

MANIFESTS = SOURCE / "tools/kubernetes"
INSTALL, REMOVE, BY_HAND = blocks_of("docs/kubernetes.md", "sh")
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
QUICK_SERVER = SERVER.replace("sleep 30", "until [ -s /tmp/said ]; do sleep 0.1; done").replace(
    "8M &", "8M >/tmp/said &"
)
# It goes on until the test lets it finish.
TRAINER = """
sample_job --gpu-mem 8M --host-mem 1M >/tmp/said &
until [ -s /tmp/said ]; do sleep 0.1; done
exec 3>>$OUT/steps
step=0 sum=0
until [ -e $OUT/finish ]; do
  step=$((step + 1))
  sum=$(((sum * 31 + step) % 1000003))
  echo $step >&3
  sleep 0.1
done
kill -USR1 $!
until grep -q "check passed" /tmp/said; do sleep 0.1; done
echo $step $sum
"""
# Each of two pods notes the numbers that the other sends, and keeps 20 of its own on their way.
PAIR = """
sample_job --gpu-mem 8M --host-mem 1M >/tmp/said &
until [ -s /tmp/said ]; do sleep 0.1; done
me=$JOB_COMPLETION_INDEX
exec 3>>/out/heard-$me
talk='seq 20
  while [ ! -e /out/finish-1 ] && read -r n; do echo $n >&3; expr $n + 20; sleep 0.05; done'
if [ $me = 0 ]; then
  httpd -f -p $IP:8000 &
  echo $IP >/out/address
  nc -l -p 7000 -e sh -c "$talk"
else
  until [ -e /out/finish-1 ] || nc "$(cat /out/address)" 7000 -e sh -c "$talk"; do sleep 0.1; done
  LD_LIBRARY_PATH=/out /out/bash -c ": <>/dev/tcp/$(cat /out/address)/8000" || exit
fi
until [ -e /out/finish-$me ]; do sleep 0.1; done
"""
VARIABLES = [
    {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
    {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
    {"name": "URL", "value": "http://$(IP):8000"},
]


class Cluster(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        # Not under /var, of which the cluster has its own.
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="ckpt-test-")))
        self.gpu, self.store = self.root / "gpu", self.root / "store"
        self.gpu.mkdir()
        self.namespace = "team"
        announce = f"export -p >{self.root}/env.new; mv {self.root}/env{{.new,}}; sleep 2h"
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

    def start_minio(self):
        """From a thread that is in the cluster's network, and lives as long."""

        def start():
            with open(f"/proc/{self._init}/ns/net") as network:
                assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
            return Minio(self.root / "minio", "10.96.0.1")

        thread = self.enter_context(concurrent.futures.ThreadPoolExecutor(1))
        server = thread.submit(start).result()
        self.callback(server.stop)
        return server

    def on_node(self, *command):
        enter = ["nsenter", "-m", "-n", "-p", "-u", "-t", self._init]
        return list(
            map(str, [*enter, "bash", "-c", f'. {self.root}/env; exec "$@"', "-", *command])
        )

    def run(self, *command, text=None, code=0):
        done = subprocess.run(
            self.on_node(*command),
            input=text,
            capture_output=True,
            text=True,
            timeout=150,
            check=False,
        )
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done.stdout if done.returncode == 0 else done.stderr

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", f"--namespace={self.namespace}", *arguments, **options)

    def items(self, query):
        """As `kubectl get` would list them, for a fraction of its time."""
        ask = 'curl -fsS --noproxy "*" --cacert "$CLUSTER_DIR/cert" '
        ask += '-H "Authorization: Bearer $CLUSTER_TOKEN" "$0"'
        url = f"https://10.96.0.1/api/v1/namespaces/{self.namespace}/{query}"
        items = json.loads(self.run("sh", "-c", ask, url))["items"]
        for item in items:
            item["metadata"].pop("managedFields", None)
        return items

    def pods(self, app):
        return self.items(f"pods?labelSelector=app={app}")

    def wait_for(self, app, count, what='"type": "Ready", "status": "True"'):
        found = []

        def are_there():
            pods = [pod for pod in self.pods(app) if "deletionTimestamp" not in pod["metadata"]]
            for pod in pods:
                ready = [c for c in pod["status"].get("conditions", []) if c["type"] == "Ready"]
                pod["ready"] = [{"type": c["type"], "status": c["status"]} for c in ready]
            found[:] = [pod for pod in pods if what in json.dumps(pod)]
            return len(found) == count

        try:
            wait_until(are_there, f"{count} of {app}", 120, POLL_SECONDS)
        except TimeoutError as error:
            raise AssertionError(
                self.kubectl("describe", "pods", f"--selector=app={app}")
            ) from error
        return found

    def events(self, app, reason):
        """The messages."""
        return [
            event["message"]
            for event in self.items(f"events?fieldSelector=reason={reason}")
            if event["involvedObject"]["name"].startswith(app)
        ]

    def wait_for_events(self, app, reason, count=1):
        try:
            wait_until(lambda: len(self.events(app, reason)) >= count, reason, 120, POLL_SECONDS)
        except TimeoutError as error:
            raise AssertionError(self.kubectl("get", "events")) from error
        return self.events(app, reason)

    def template(self, app, image=IMAGE, script=SERVER, model="A", **annotations):
        places = {
            "gpu": (self.gpu, self.gpu),
            "driver": (BUILD / "sim/libcuda.so.1", "/lib/libcuda.so.1"),
        }
        container = {
            "name": "server",
            "image": image,
            "command": ["sh", "-c", script],
            "env": [
                {"name": "SIM_GPU_DIR", "value": str(self.gpu)},
                {"name": "MODEL", "value": model},
                *VARIABLES,
            ],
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

    def job_template(self, app, script, out, **annotations):
        """The directory `out` is its /out."""
        template = self.template(app, script=script, **annotations)
        (container,) = template["spec"]["containers"]
        del container["readinessProbe"]
        container["env"].append({"name": "OUT", "value": "/out"})
        container["volumeMounts"].append({"name": "out", "mountPath": "/out"})
        template["spec"]["volumes"].append({"name": "out", "hostPath": {"path": str(out)}})
        template["spec"] |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": 120}
        return template

    def evict(self, pod):
        name = pod["metadata"]["name"]
        # Or the controller would wait for minutes before the last replacements.
        self.kubectl("patch", "pod", name, "--type=merge", '-p{"metadata": {"finalizers": null}}')
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        url = f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction"
        self.run("kubectl", "create", "--raw", url, "-f-", text=json.dumps(eviction))

    def create(self, kind, body):
        version = {"Pod": "v1", "Job": "batch/v1"}.get(kind, "apps/v1")
        self.kubectl("create", "-f-", text=json.dumps({"apiVersion": version, "kind": kind} | body))

    def answer_of(self, pod):
        return self.run("curl", "-fsS", f"http://{pod['status']['podIP']}:8000/answer")

    def follow(self, commands):
        """Those of the manual, for a ckpt that is installed under `root`."""
        commands = re.sub("/usr/(share|libexec)/ckpt", rf"{self.root}\g<0>", commands)
        return self.run("env", "-C", self.root, "bash", "-ec", commands)

    def helm(self, *arguments, **options):
        return self.run("helm", "--namespace=ckpt", *arguments, **options)

    def install(self, *options):
        values = f"--values={self.root}/values.json"
        self.helm("upgrade", "--install", "ckpt", MANIFESTS / "chart", values, *options)
        self.run("kubectl", "rollout", "status", "-nckpt", "daemonset/ckpt", "--timeout=120s")

    def rebuild(self, name, text):
        """The job's image, with another file."""
        (self.root / "files/etc/shipped").write_text(text)
        archive = self.root / "rebuilt.tar"
        pack = [MANIFESTS / "pack-image.sh", self.root / "files", name, archive]
        subprocess.run(pack, check=True)
        self.run("ctr", "--namespace=k8s.io", "images", "import", archive)

    def snapshots(self, namespace):
        listed = json.loads(self.run("kubectl", "ckpt", "list", "-n", namespace, "--json"))
        return [one["location"] for one in listed["snapshots"]]

    def build_image(self, source, build):
        """The DaemonSet's, from a checkout."""
        archive, script = self.root / "built.tar", source / "tools/kubernetes/build-image.sh"
        subprocess.run([script, archive], env=os.environ | {"CKPT_BUILD": str(build)}, check=True)
        self.run("ctr", "--namespace=k8s.io", "images", "import", archive)

    def container_of(self, app):
        (pod,) = self.pods(app)
        (status,) = pod["status"]["containerStatuses"]
        return status["containerID"], status["state"]["running"]


@pytest.fixture(scope="module")
def cluster():
    for program in (ENGINES / "bin/kubelet", ENGINES / "bin/helm", MINIO):
        need(program)
    adopt_orphans()
    with Cluster() as made:
        root = made.root
        make_image(BUILD, root / "files", root / "job.tar")
        subprocess.check_output(["cmake", "--install", BUILD, "--prefix", root / "usr", "--strip"])
        simulation = {"LD_LIBRARY_PATH": str(BUILD / "sim"), "SIM_GPU_DIR": str(made.gpu)}
        made.tenant = {"locations": [f"{made.store}/{{namespace}}"], "env": simulation}
        made.wait_ready()
        made.minio = made.start_minio()
        made.minio.make_bucket("fleet")
        subprocess.run([BUILD / "bin/ckpt", "keygen", "--quiet", root / "key"], check=True)
        remote = made.minio.env | {"AWS_EC2_METADATA_DISABLED": "true"}
        remote["CKPT_ENCRYPT_KEY"] = "/etc/ckpt/search.key"
        search = {"locations": ["s3://fleet/search"], "env": simulation | remote}
        values = {"tenants": {"*": made.tenant, "search": search}}
        values["files"] = {"search.key": (root / "key").read_text()}
        (root / "values.json").write_text(json.dumps(values))
        with (root / "env").open("a") as env:
            env.write(f"export PATH=$PATH:/usr/local/bin HOME={root}/home\n")
        made.run("ctr", "--namespace=k8s.io", "images", "import", root / "job.tar")
        made.run("ctr", "--namespace=k8s.io", "images", "tag", IMAGE, "localhost/job:other")
        for namespace in ("team", "search"):
            made.run("kubectl", "create", "namespace", namespace)
        idle = ["--image=localhost/busybox:test", "--labels=app=bystander"]
        wait_until(lambda: "default" in made.kubectl("get", "sa"), "an account", 60, POLL_SECONDS)
        made.kubectl("run", "bystander", *idle)
        made.wait_for("bystander", 1)
        made.before = made.container_of("bystander"), made.run("containerd", "config", "dump")
        made.follow(INSTALL)
        made.install()
        made.create("Pod", made.template("original"))
        (made.original,) = made.wait_for("original", 1)
        made.saved = json.loads(
            made.run("kubectl", "ckpt", "save", "-n", "team", "original", "warm", "--json")
        )
        yield made


@pytest.fixture
def search(cluster):
    """In the namespace whose snapshots are in a bucket, and encrypted."""
    cluster.namespace = "search"
    yield cluster
    cluster.namespace = "team"


@pytest.fixture
def second_node(cluster):
    """The root directory of the node "second", whose GPU is another of the same model."""
    gpu = Path(tempfile.mkdtemp(dir=cluster.root))
    env = os.environ | {"CLUSTER_JOIN": cluster.run("printenv", "CLUSTER_DIR").strip()}
    env["CLUSTER_IMAGES"] = f"{cluster.root}/ckpt-image.tar {cluster.root}/job.tar"
    announce = f"mount --bind {gpu} {cluster.gpu} && echo 2 >{gpu}/first-uuid && sleep 2h"
    node = subprocess.Popen([SUPPORT / "cluster.sh", "bash", "-c", announce], env=env)
    try:
        wait_until(lambda: any(gpu.iterdir()) or node.poll(), "the second node", 300, 0.1)
        with mock.patch.object(cluster, "namespace", "ckpt"):
            cluster.wait_for("ckpt", 2)
        yield Path(f"/proc/{descendants(node.pid)[1]}/root")
    finally:
        node.terminate()
        node.wait(60)
        cluster.kubectl("uncordon", "node")
        cluster.kubectl("delete", "node/second")
        # Kubernetes would take a minute to give them up, and `kubectl ckpt` might turn to one.
        pods = ["pods", "--field-selector=spec.nodeName=second"]
        for namespace in ("ckpt", cluster.namespace):
            cluster.run("kubectl", "delete", "-n", namespace, *pods, "--force")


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
    assert len(cluster.events("original", "Saved")) == 1

    names = [pod["metadata"]["name"] for pod in pods]
    cluster.kubectl("delete", "pods", *names[1:])
    assert cluster.answer_of(pods[0]) == answer
    script = "hostname; cat /dev/shm/answer; kill -USR1 $(pidof sample_job)"
    assert cluster.kubectl("exec", names[0], "--", "sh", "-c", script) == f"{names[0]}\n{answer}"
    wait_until(
        lambda: "check passed" in cluster.kubectl("logs", names[0]), "the log", 120, POLL_SECONDS
    )
    cluster.kubectl("exec", names[0], "--", "kill", "1", code=None)
    cluster.wait_for("copy", 1, '"exitCode": 42')
    cluster.kubectl("delete", "deployment/copy")


def test_the_manuals_snapshot_by_hand_is_listed(cluster):
    cluster.follow(BY_HAND.replace("llama-0", "original"))
    assert str(cluster.store / "team/tuned") in cluster.snapshots("team")


def test_a_snapshot_that_cannot_be_used_gives_its_reason(cluster):
    for copy in ("team/damaged", "other/warm"):
        shutil.copytree(cluster.store / "team/warm", cluster.store / copy)
    flip(biggest_pack(cluster.store / "team/damaged"), 100_000)
    cases = {
        "is damaged": {"restore_from": "damaged"},
        "another image": {"restore_from": "warm", "image": "localhost/job:other"},
        "not among the locations": {"restore_from": cluster.store / "other/warm"},
        "no snapshot": {"restore_from": "missing", "restor": "warm"},
        "variable MODEL": {"restore_from": "warm", "model": "B"},
    }
    for number, case in enumerate(cases.values()):
        cluster.create("Pod", cluster.template(f"fails-{number}", **case))
        cluster.create("Pod", cluster.template(f"cold-{number}", on_failure="cold-start", **case))
    for number, reason in enumerate(cases):
        cluster.wait_for(f"fails-{number}", 1, "StartError")
        assert reason in json.dumps(cluster.pods(f"fails-{number}")[0]["status"])
        assert reason in cluster.events(f"fails-{number}", "Refused")[0]
        cluster.kubectl("delete", f"pod/fails-{number}", "--wait=false")
        cluster.wait_for(f"cold-{number}", 1, '"running": {')

        def log(number=number):
            return cluster.kubectl("logs", f"cold-{number}")

        wait_until(lambda: "ready on the GPU" in log(), "a cold start", 120, POLL_SECONDS)
        assert "ready on the GPU" in log().splitlines()[0]
        assert reason in cluster.events(f"cold-{number}", "ColdStart")[0]
        cluster.kubectl("delete", f"pod/cold-{number}", "--grace-period=1", "--wait=false")
    cluster.create("Pod", cluster.template("slip", container="sever", warm="model"))
    assert "ckpt/container" in cluster.wait_for_events("slip", "UnknownAnnotation")[0]
    cluster.kubectl("delete", "pod/slip", "--grace-period=1", "--wait=false")
    (unknown,) = cluster.events("cold", "UnknownAnnotation")
    assert unknown.startswith("ckpt/restor has no effect")


def test_the_first_pod_that_is_ready_warms_the_others(search, record_property):
    def scale_to(count):
        search.kubectl("scale", "deployment/auto", f"--replicas={count}")
        return search.wait_for("auto", count)

    name = "localhost/job:auto"
    search.rebuild(name, "old code\n")
    script = "read -r code </etc/shipped" + QUICK_SERVER.replace(
        "xxd -p", 'xxd -p | sed "s/^/$code /"'
    )
    template = search.template("auto", name, script, warm="model")
    spec = {"selector": {"matchLabels": {"app": "auto"}}, "template": template}
    search.create("Deployment", {"metadata": {"name": "auto"}, "spec": spec})
    search.wait_for_events("auto", "Saved")
    scale_to(2)
    # The node has a copy by now. MinIO keeps a small object, such as a manifest, in another file.
    packs = list((search.minio.directory / "fleet").rglob("*.pack/*/part.*"))
    assert packs
    for pack in packs:
        pack.write_bytes(bytes(pack.stat().st_size))
    pods = scale_to(4)
    record_property("seconds to readiness", sorted(map(seconds_to_readiness, pods)))
    (answer,) = {search.answer_of(pod) for pod in pods}
    assert answer.startswith("old code")
    counts = [len(search.events("auto", why)) for why in ("ColdStart", "Saved", "Restored")]
    assert counts == [1, 1, 3]
    assert search.kubectl("logs", "--selector=app=auto") == ""

    # Two that start cold together give one snapshot.
    search.rebuild(name, "new code\n")
    answers = sorted(map(search.answer_of, scale_to(6)))
    assert [one[:3] for one in answers] == ["new"] * 2 + ["old"] * 4
    search.wait_for_events("auto", "Saved", 2)
    scale_to(1)
    assert len(search.snapshots("search")) == 2 and len(search.events("auto", "Saved")) == 2


def test_a_job_that_is_evicted_five_times_repeats_no_step(cluster, second_node):
    def steps():
        return list(map(int, (out / "steps").read_text().split()))

    out = cluster.root / "out"
    out.mkdir()
    (out / "steps").touch()
    template = cluster.job_template("train", TRAINER, out, every="3s", **{"continue": "run1"})
    cluster.kubectl("cordon", "second")
    cluster.create("Job", {"metadata": {"name": "train"}, "spec": {"template": template}})
    cluster.wait_for_events("train", "Saved")
    for here, there in itertools.pairwise(["node", "second"] * 3):
        (pod,) = cluster.wait_for("train", 1)
        assert pod["spec"]["nodeName"] == here
        cluster.kubectl("cordon", here)
        cluster.kubectl("uncordon", there)
        done = len(steps())
        wait_until(lambda done=done: len(steps()) > done, "a step")
        cluster.evict(pod)
    cluster.wait_for("train", 1)
    (out / "finish").touch()
    (pod,) = cluster.wait_for("train", 1, '"phase": "Succeeded"')
    assert pod["spec"]["nodeName"] == "second"

    last, result = map(int, cluster.kubectl("logs", pod["metadata"]["name"]).split())
    assert steps() == list(range(1, last + 1))
    assert result == functools.reduce(lambda sum_, step: (sum_ * 31 + step) % 1000003, steps())
    counts = [len(cluster.events("train", why)) for why in ("ColdStart", "Restored", "NotSaved")]
    assert counts == [1, 5, 0]

    # As the next run of a CronJob: a job that has finished is not continued, on any node.
    template["spec"]["nodeName"] = "node"
    cluster.create("Job", {"metadata": {"name": "next"}, "spec": {"template": template}})
    cluster.wait_for_events("next", "ColdStart")
    cluster.kubectl("delete", "job/next", "--wait=false")


def test_a_warm_pod_starts_from_the_snapshot_of_another_node(search, second_node):
    def answer_on(node):
        template = search.template(f"on-{node}", script=QUICK_SERVER, warm="roaming")
        template["spec"]["nodeName"] = node
        search.create("Pod", template)
        return search.answer_of(*search.wait_for(f"on-{node}", 1))

    answer = answer_on("node")
    search.wait_for_events("on-node", "Saved")
    cache = second_node / "var/cache/ckpt/pods/search"
    assert not cache.exists()
    assert answer_on("second") == answer
    wait_until(lambda: any(map(Path.is_file, cache.rglob("*"))), "the node's own copy", 120, 0.2)
    search.kubectl("delete", "pod/on-node", "--wait=false")


def test_the_pods_of_an_indexed_job_keep_their_connection_at_new_addresses(cluster):
    def heard():
        return [list(map(int, file.read_text().split("\n")[:-1])) for file in notes]

    def talking_pods():
        """More than was on its way has come through."""
        before = max(map(len, heard()))
        wait_until(lambda: min(map(len, heard())) > before + 40, "the pods to talk", 120, 0.2)
        pods = cluster.wait_for("pair", 2)
        return {int(pod["metadata"]["name"].split("-")[1]): pod for pod in pods}

    out = cluster.root / "pair"
    out.mkdir()
    # For a new connection to pod 0's first address. BusyBox is static, and loads no tracker.
    for file in ("/bin/bash", "/lib/x86_64-linux-gnu/libtinfo.so.6"):
        shutil.copy(file, out)
    notes = [out / f"heard-{index}" for index in range(2)]
    for file in notes:
        file.touch()
    template = cluster.job_template("pair", PAIR, out, every="5s", **{"continue": "run1-pair"})
    # So each eviction has one pod replaced, and the other restarted in place.
    template["spec"]["restartPolicy"] = "OnFailure"
    spec = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "template": template}
    cluster.create("Job", {"metadata": {"name": "pair"}, "spec": spec})
    cluster.wait_for_events("pair", "Saved", 2)
    pods = first = talking_pods()
    for index in range(2):
        cluster.evict(pods[index])
        cluster.wait_for_events("pair", "Restored", 2 * (index + 1))
        pods = talking_pods()
    addresses = {pod["status"]["podIP"] for pod in (*first.values(), *pods.values())}
    assert len(addresses) == 4

    # Pod 1 has lost its network by the time that its status is known.
    for count, index in enumerate((1, 0), 1):
        (out / f"finish-{index}").touch()
        cluster.wait_for("pair", count, '"phase": "Succeeded"')
    for numbers in heard():
        assert numbers == list(range(1, len(numbers) + 1))
    record = cluster.store / "team/run1-pair.server.all/.ckpt-series"
    wait_until(lambda: '"finished":true' in record.read_text(), "the series' end", 120)
    counts = [len(cluster.events("pair", why)) for why in ("ColdStart", "Restored", "NotSaved")]
    assert counts == [2, 4, 0]


def test_a_save_is_undone_when_kubectl_is_killed(cluster):
    started = cluster.root / "started"
    hook = f"--before=touch {started}; sleep 600"
    save = ["kubectl-ckpt", "save", "team/original", "abandoned", hook]
    with subprocess.Popen(cluster.on_node(*save)) as entry:
        wait_until(started.exists, "the save", 120)
        os.kill(descendants(entry.pid)[1], signal.SIGKILL)
    wait_until(lambda: "abandoned" not in cluster.run("ps", "-eo", "args"), "its end", 60, 0.2)
    assert not (cluster.store / "team/abandoned").exists()
    assert cluster.answer_of(cluster.original)


def test_a_wrong_value_fails_the_upgrade(cluster):
    for value, named in (
        ("keepUnused=1", "keepUnused"),
        ("keepUnusedSeconds=7d", "keepUnusedSeconds"),
        ("tenants.team.location=/a", "location"),
        ("tenants.Team.locations={/a}", "Team"),
        ("tenants.team.env.CKPT_ENCRYPT_KEY=", "CKPT_ENCRYPT_KEY"),
    ):
        assert named in cluster.helm("upgrade", "ckpt", MANIFESTS / "chart", "--set", value, code=1)


def test_only_what_nothing_can_use_is_removed_in_time(cluster):
    """A pod with the old image runs on, and the Job that has finished is still there."""
    before = cluster.snapshots("team")
    cluster.install("--set=keepUnusedSeconds=10")
    wait_until(lambda: len(cluster.snapshots("search")) == 1, "a removal", 120, POLL_SECONDS)
    cluster.run("kubectl", "--namespace=search", "delete", "deployment/auto", "--wait=false")
    assert cluster.snapshots("team") == before and any("run1" in one for one in before)
    cluster.kubectl("delete", "job/train", "job/pair")
    kept = [one for one in before if "run1" not in one]
    wait_until(lambda: not list(cluster.store.glob("team/run1*")), "the jobs' to go", 120)
    assert cluster.snapshots("team") == kept
    wait_until(lambda: cluster.snapshots("search") == [], "the last to go", 120, POLL_SECONDS)


def test_the_kubelets_checkpoint_goes_through_ckpt(cluster):
    url = "https://127.0.0.1:10250/checkpoint/team/original/server"
    (archive,) = json.loads(cluster.run("curl", "-ksS", "--fail-with-body", "-XPOST", url))["items"]
    cluster.run("cp", archive, cluster.root / "checkpoint.tar")
    with tarfile.open(cluster.root / "checkpoint.tar") as files:
        assert "checkpoint/manifest.json" in files.getnames()
    assert cluster.answer_of(cluster.original)


def test_a_tag_that_has_moved_does_not_run_the_old_code(cluster):
    cluster.rebuild(IMAGE, "of the IMAGE\n")
    cluster.create("Pod", cluster.template("moved", restore_from="warm"))
    cluster.wait_for("moved", 1, "StartError")
    assert "its files differ" in cluster.kubectl("describe", "pod/moved")


def test_the_daemon_set_takes_ckpt_away_again(cluster):
    cluster.kubectl("delete", "pods", "--selector=app!=bystander", "--grace-period=1")
    cluster.follow(REMOVE)
    cluster.run("rm", "/usr/local/bin/kubectl-ckpt")
    settings = cluster.run("containerd", "config", "dump")
    assert (cluster.container_of("bystander"), settings) == cluster.before
    assert "ckpt" not in cluster.run("ls", "-l", "/opt", "/usr/local/bin", "/etc/containerd/conf.d")
    assert cluster.run("ls", "/etc/ckpt") == ""


def test_the_chart_takes_over_from_the_last_release_with_its_pods_and_snapshots(cluster):
    build = SOURCE / ".deps/releases/last"
    source = build.resolve().with_name("source")
    need(source / "tools/kubernetes/build-image.sh")
    base = shutil.copytree(source / "tools/kubernetes/base", cluster.root / "base")
    (base / "tenants.json").write_text(json.dumps({"*": cluster.tenant}))
    cluster.build_image(source, build)
    cluster.run("kubectl", "apply", "-k", base)
    cluster.run("kubectl", "rollout", "status", "-nckpt", "daemonset/ckpt", "--timeout=120s")
    cluster.create("Pod", cluster.template("elder", script=QUICK_SERVER))
    answer = cluster.answer_of(*cluster.wait_for("elder", 1))
    cluster.run(source / "tools/kubernetes/kubectl-ckpt.sh", "save", "team/elder", "released")
    before = cluster.container_of("elder"), cluster.container_of("bystander")

    cluster.build_image(SOURCE, BUILD)
    (step,) = re.findall("`(kubectl delete .*?)`", (SOURCE / "docs/changelog.md").read_text())
    cluster.follow(step)
    cluster.install()
    assert (cluster.container_of("elder"), cluster.container_of("bystander")) == before

    cluster.run(MANIFESTS / "kubectl-ckpt.sh", "save", "team/elder", "upgraded")
    for name in ("released", "upgraded"):
        cluster.create("Pod", cluster.template(name, script=QUICK_SERVER, restore_from=name))
        assert cluster.answer_of(*cluster.wait_for(name, 1)) == answer
    other = cluster.template("other", script=QUICK_SERVER, model="B", restore_from="upgraded")
    cluster.create("Pod", other)
    cluster.wait_for("other", 1, "StartError")
    assert "variable MODEL" in cluster.events("other", "Refused")[0]
    cluster.kubectl("delete", "pods", "elder", "released", "upgraded", "other", "--timeout=120s")

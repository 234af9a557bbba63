"""The commands of the README and the guides work as written.

Only the directories, the bucket and the jobs' own programs are the tests'. test_schedulers.py has
the unit and the batch scripts, and test_kubernetes.py the commands of docs/kubernetes.md.
"""

import json
import re

import pytest

from containers import IMAGE, PODMAN, Podman, await_podmans_cleanup
from harness import SOURCE, script
from manual import HOLD_GPU_MEMORY, Page, Shell, blocks_of
from rig import BUILD, need
from supervision import PREEMPTED

pytestmark = pytest.mark.simulated

SERVER = """
import http.server

class Health(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"I am {app.name}\\n".encode())

app = http.server.HTTPServer(("127.0.0.1", 8000), Health)
app.name = "the first"
"""
LOOP = """
import itertools, os, time
import ckpt

workspace, batches = bytearray(b"x" * 4096), itertools.count()

def train(batch, workspace):
    os.write(1, f"{os.getpid()} batch {batch}\\n".encode())
    time.sleep(0.05)
"""


def small_job(rig):
    return rig.sample_command(gpu="4M", host="1M")


def start_job(rig, shell, name="pid", track=False):
    shell.stand_in("job", *small_job(rig))
    ready = len(shell.output.lines("ready"))
    shell.run(f"ckpt run {'--track' * track} -- job &\n{name}=$!")
    shell.until(lambda: len(shell.output.lines("ready")) > ready, "the job")


def assert_intact(shell, pid="$pid"):
    before = len(shell.output.lines("check"))
    shell.run(f"kill -USR1 {pid}")
    shell.until(lambda: len(shell.output.lines("check")) > before, "the job's check")
    assert shell.output.lines("check")[-1][2] == "passed"


def result_of(shell, command):
    return json.loads(shell.value_of(f"ckpt {command} --json"))


def outlast_a_notice(shells, command):
    """Leaves the job running, once it has been continued."""
    for phrase in ("from nothing", "Continued the job"):
        for shell in shells:
            shell.start(command)
        for shell in shells:
            shell.await_text(phrase)
        for shell in shells:
            shell.await_more("step")
        if phrase == "from nothing":
            assert shells[0].end() == PREEMPTED
            for shell in shells[1:]:
                assert shell.value_of("wait $started || echo $?") == str(PREEMPTED)
    for shell in shells:
        steps = [int(row[2]) for row in shell.output.lines("step")]
        assert steps == list(range(steps[0], steps[0] + len(steps)))


def assert_shared(shell, count):
    shell.until(lambda: shell.text().count("ready on the GPU") >= count, "the jobs")
    for row in shell.output.lines("ready")[-count:]:
        assert_intact(shell, row[0])


@pytest.mark.unprivileged
def test_every_link_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}

    for page in (SOURCE / "README.md", *SOURCE.glob("docs/*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"


def test_the_readme(rig):
    shell = Shell(rig)
    shell.stand_in("python", *script("supervised_job", "files"))
    shell.stand_in("vllm", *small_job(rig))
    with Page("README.md") as page:
        start_job(rig, shell)
        for block in (page.next("--stop"), page.next("--clone")):
            (pid,) = re.findall(r"^\d+$", shell.run(block), re.M)
            assert_intact(shell, pid)
            shell.run(f"restored+=' {pid}'")
        shell.run("kill -KILL $restored")
        shell.start(page.next("--to"))
        shell.await_text("from nothing")
        shell.await_more("step")
        assert shell.end() == PREEMPTED
        shell.run(page.next("--share"))
        shell.await_text("ready on the GPU", 3)
        assert_shared(shell, 2)


def test_keeping_a_job_alive(rig):
    shell = Shell(rig)
    shell.stand_in("python", *script("supervised_job", "files"))
    with Page("docs/supervisor.md") as page:
        command = page.next("ckpt run")
        outlast_a_notice([shell], command)
        rig.path("exit").touch()
        shell.run("wait $started")
        assert "finished" in shell.run(page.next("ckpt list"))
        assert "finished" in shell.run(command)

        start_job(rig, shell)
        shell.start(page.next("ckpt save"))
        shell.await_text("run2/snap-000001")
        assert shell.end() == 0
        assert_intact(shell)


def test_starting_a_server_fast(rig):
    rig.set("count", 2)
    (lines,) = blocks_of("docs/fast-start.md", "python")
    serve = "print('listening', flush=True)\napp.serve_forever()"
    rig.path("serve.py").write_text(f"{HOLD_GPU_MEMORY}{SERVER}\n{lines}\n{serve}\n")
    shell = Shell(rig)
    shell.run("export no_proxy=127.0.0.1")
    with Page("docs/fast-start.md") as page:
        shell.run(page.next("ckpt run"))
        log = rig.path("server.log")
        shell.until(lambda: log.exists() and "listening" in log.read_text(), "the server")
        shell.run(page.next("ckpt save"))
        shell.run(page.next("ckpt restore"))
        assert shell.value_of("curl -fsS http://127.0.0.1:8000/health") == "I am only"
        shell.run(page.next("--clone"))
        assert shell.value_of(page.next("curl")) == "I am 0"

    (unit,) = blocks_of("docs/fast-start.md", "ini")
    command = re.search(r"^ExecStart=(.*?')$", unit, re.M | re.S)[1].replace("$$", "$")
    shell.start(f"{command} --clone --set REPLICA=unit")
    shell.await_text("I am unit")


def test_sharing_a_gpu(rig):
    shell = Shell(rig)
    for name in ("python", "vllm"):
        shell.stand_in(name, *small_job(rig))

    def states():
        return [result_of(shell, f"status --pid ${name}")["state"] for name in "AB"]

    with Page("docs/sharing.md") as page:
        shell.run(page.next("--share"))
        assert_shared(shell, 3)
        shown = shell.value_of(page.next("ckpt status")).split()
        assert {row[0] for row in shell.output.lines("ready")} <= set(shown)
        shell.run("kill -KILL $(jobs -p)")

        start_job(rig, shell, "A", track=True)
        shell.run(page.next("ckpt suspend"))
        start_job(rig, shell, "B", track=True)
        there, back = page.next("ckpt resume").splitlines()
        shell.run(there)
        assert states() == ["running", "suspended"]
        shell.run(back)
        assert states() == ["suspended", "running"]
        shell.run(page.next("--keep-context"))
        assert_intact(shell, "$B")


def test_moving_a_job(rig, switch):
    nodes = [switch.add_node() for _ in range(2)]
    spelling = {"tcp://node2": f"tcp://{nodes[1].address}"}
    first, second = (Shell(rig, f"/run/netns/{node.name}", spelling) for node in nodes)
    with Page("docs/migration.md") as page:
        first.run(page.next("keygen"))
        second.start(page.next("ckpt serve"))
        second.await_text(":7070")
        start_job(rig, first)
        first.run(page.next("ckpt migrate"))
        log = rig.path("var/log/job.log")
        second.until(lambda: "beat" in log.read_text(), "the job")
        assert first.value_of("wait $pid || kill -l $?") == "KILL"

        start_job(rig, first)
        first.run(page.next("ckpt list"))
        first.run("ckpt verify tcp://node2:7070/monday")
        assert second.end() == 0


def test_several_ranks(rig):
    shell = Shell(rig)
    shell.stand_in("torchrun", *script("ranks", 2, "descriptor", "ipc"))
    with Page("docs/ranks.md") as page:
        shell.run(page.next("ckpt run"))
        shell.until(lambda: len(shell.output.lines("ready")) == 2, "the ranks")
        assert "device engine" in shell.run(page.next("ckpt save"))
    assert len(result_of(shell, "inspect /nvme/snap")["processes"]) == 2


def test_several_nodes(rig, switch):
    nodes = [switch.add_node() for _ in range(2)]
    shells = [Shell(rig, f"/run/netns/{node.name}") for node in nodes]
    addresses = " ".join(node.address for node in nodes)
    for rank, shell in enumerate(shells):
        shell.stand_in("torchrun", *script("mesh_job", rank))
        shell.run(f"ip route add default via {nodes[1 - rank].address}")
        shell.run(f"RANK={rank} HEAD={nodes[0].address}; export MESH='{addresses}'")
    with Page("docs/nodes.md") as page:
        outlast_a_notice(shells, page.next("ckpt run"))


def test_a_bucket(rig, bucket):
    spelling = {"s3://fleet/": bucket.url(), "eu-west-1": rig.env["AWS_REGION"]}
    shell = Shell(rig, "/proc/self/ns/net", spelling)
    with Page("docs/s3.md") as page:
        start_job(rig, shell)
        (pid,) = re.findall(r"^\d+$", shell.run(page.next("ckpt restore")), re.M)
        assert_intact(shell, pid)
        shell.run(page.next("ckpt copy"))
    shell.run("ckpt verify /nvme/warm")


def test_encryption(rig):
    shell = Shell(rig)
    start_job(rig, shell)
    shell.run("ckpt save --pid $pid --to /nvme/plain")
    with Page("docs/encryption.md") as page:
        shell.run(page.next("keygen"))
        shell.run(page.next("not-encrypted"))
        shell.run("mv /nvme/warm /nvme/warm.old")
        shell.run(page.next("renamed"))
    for name in ("sealed", "warm"):
        assert result_of(shell, f"inspect /nvme/{name}")["encrypted"]


def test_containers(rig, image):
    need(PODMAN)
    # See test_containers.py for the stand-in's variables, and for the short paths.
    shell = Shell(rig, spelling={"/usr/libexec/ckpt/bin": str(rig.path("helpers"))})
    variables = [f"{name}={rig.env[name]}" for name in ("LD_LIBRARY_PATH", "SIM_GPU_DIR")]
    criu = ["env", *variables, "CKPT_STATE_DIR=/run/state", BUILD / "libexec/ckpt/bin/criu"]
    shell.stand_in("criu", *criu, '"$@"')
    shell.run(f"mkdir {rig.path('helpers')}; mv $(command -v criu) {rig.path('helpers')}")
    Podman(rig.path("podman"), {})
    places = [f"--{name}=/run/podman/{name}" for name in ("root", "runroot", "tmpdir")]
    shell.stand_in("podman", PODMAN, *places, '"$@"')
    shell.run(f"export CONTAINERS_CONF={rig.path('podman/containers.conf')}")
    shell.run(f"podman load --signature-policy podman/policy.json --input {image}/image.tar")
    driver = f"{BUILD}/sim/libcuda.so.1:/lib/x86_64-linux-gnu/libcuda.so.1:ro"
    options = f"--network=none --env=SIM_GPU_DIR -v {rig.gpu}:{rig.gpu} -v {driver}"
    shell.run(
        f"podman run -d --name server {options} {IMAGE} sample_job --gpu-mem 4M --host-mem 1M"
    )

    def await_line(line):
        shell.until(lambda: line in shell.value_of("podman logs server"), line)

    await_line("ready on the GPU")
    with Page("docs/containers.md") as page:
        shell.run(page.next("checkpoint"))
        assert "Checkpoint" in rig.driver_calls()
        await_podmans_cleanup()
        shell.run("podman rm server")
        shell.run(page.next("restore"))
        shell.run(page.next("ckpt save"))
    shell.run("podman kill --signal USR1 server")
    await_line("check passed")
    shell.run("podman rm --force --time 0 server")
    assert result_of(shell, "inspect /nvme/server")["container"]["root"]


def test_python(rig):
    calls, series, steps = blocks_of("docs/python.md", "python")
    shell = Shell(rig)
    driver = f"import sys\npid = int(sys.argv[1])\n{calls}\nprint('restored', job.pid)\n{series}\n"
    rig.path("driver.py").write_text(shell.localize(driver))
    start_job(rig, shell)
    printed = rig.new_log()
    shell.start(f"python -u driver.py $pid >>{printed}")
    shell.until(lambda: "run1/snap-000001" in printed.read_text(), "the series")
    (pid,) = re.findall(r"^restored (\d+)$", printed.read_text(), re.M)
    assert_intact(shell, pid)
    shell.run(f"kill {pid}; wait $started")

    rig.path("loop.py").write_text(f"{LOOP}\n{steps}\n")
    shell.run("touch connection.json; connection=connection.json\npython loop.py &\npid=$!")
    shell.await_more("batch")
    shell.await_more("batch")
    with Page("docs/python.md") as page:
        # test_everyday.py has the real kernel.
        shell.run(page.next("ckpt save"))
        shell.run("kill $pid; wait $pid || true")
        shell.run(page.next("ckpt restore"))
    shell.until(rig.path("kernel.log").read_text, "the restored job")


def test_troubleshooting(rig):
    shell = Shell(rig)
    start_job(rig, shell)
    shell.run(f"{BUILD}/libexec/ckpt/bin/cuda-checkpoint --action lock --pid $pid")
    with Page("docs/troubleshooting.md") as page:
        assert "locked" in shell.run(page.next("ckpt recover"))
    assert_intact(shell)

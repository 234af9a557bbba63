"""What operators and supervisors see: identities, hooks, status, metrics and keys."""

import http.client
import json
import re
import socket
import subprocess

import pytest

from harness import wait_until
from rig import SOURCE

pytestmark = pytest.mark.job_size("small")

ODD = 'a "quoted\\" } ü # {'


def test_a_shell_reads_its_values_as_the_docs_say(rig):
    (read,) = re.findall(r"^```sh\n(.*?)\n```$", (SOURCE / "docs/replicas.md").read_text(), re.M)
    tell = f'tell() {{ {read} | sed "s/^/$$ value /"; echo $$ told; }}; trap tell USR1'

    job = rig.start(["bash", "-c", f"{tell}; echo $$ ready; while :; do sleep 0.05; done"])

    def values_after(count):
        wait_until(lambda: len(job.lines("told")) == count, "the signal")
        return dict(" ".join(row[2:]).split("=", 1) for row in job.lines("value"))

    saved = rig.stop(job)
    job = rig.adopt(
        rig.restore("--set", f"A={ODD}", "--set", "B=1", "--signal", "USR1")["pid"], job.log
    )
    first = values_after(1)
    assert (first["A"], first["B"]) == (ODD, "1")
    assert (first["CKPT_GENERATION"], first["CKPT_SNAPSHOT"]) == ("1", saved["id"])

    server = rig.serve("--allow-restore")
    flags = ["--to", server.url(), "--set", "B=2", "--signal", "sigusr1"]
    rig.adopt(rig.ckpt("migrate", "--pid", job.pid, *flags)["pid"], job.log)
    second = values_after(2)
    assert (second["A"], second["B"], second["CKPT_GENERATION"]) == (ODD, "2", "2")
    assert second["CKPT_INSTANCE"] != first["CKPT_INSTANCE"]


@pytest.mark.parametrize(
    "flags", ["--set A", "--set =1", "--set CKPT_GENERATION=1", "--set A=1\nB=2", "--signal KILL"]
)
def test_bad_identities_are_usage_errors(rig, flags):
    assert rig.restore(*flags.split(" "), code=2)["error"]["id"] == "usage"


def test_a_failed_canary_sends_no_ready(rig):
    job = rig.job()
    rig.save(job)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
        systemd.bind(str(rig.spool / "notify"))
        env = {"NOTIFY_SOCKET": rig.spool / "notify"}
        rig.restore_copy(job, "--clone", "--after", "false", env=env)
        assert b"READY" not in systemd.recv(100)
        canary = f'echo $CKPT_PID >{rig.path("pid")}; nsenter --net="$CKPT_NETNS" true'
        clone = rig.restore_copy(job, "--clone", "--after", canary, env=env)
        assert b"READY=1" in systemd.recv(100)
    assert int(rig.path("pid").read_text()) == clone.pid


@pytest.mark.simulated
def test_status_shows_every_gpu_job_of_the_host(rig):
    running, suspended = rig.job(children=2), rig.job(tracked=True)
    rig.job(gpu=0)
    rig.ckpt("suspend", "--pid", suspended.pid)
    jobs = {j["pid"]: (j["state"], len(j["processes"])) for j in rig.ckpt("status")["jobs"]}
    assert jobs == {running.pid: ("running", 3), suspended.pid: ("suspended", 1)}
    rig.ckpt("resume", "--pid", suspended.pid)


def samples_in(text):
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    samples = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, value in samples}


def test_metrics_count_commands_and_requests(rig):
    server, job = rig.serve("--metrics", "127.0.0.1:0"), rig.job()
    file = ["--metrics-file", rig.path("ckpt.prom")]
    labels = ["--label", f"team.a/b={ODD.replace(chr(92), '')}"]
    saves = [rig.save(job, *file, *labels, to=to) for to in (rig.path(ODD), server.url("snap"))]
    rig.save(job, *file, to=rig.path(ODD), code=3)

    samples = samples_in(file[1].read_text())
    assert samples['ckpt_commands_total{command="save",result="ok"}'] == 2
    assert samples['ckpt_commands_total{command="save",result="destination-taken"}'] == 1
    assert samples['ckpt_raw_bytes_total{command="save"}'] == sum(s["raw_bytes"] for s in saves)
    assert samples['ckpt_pause_seconds_sum{command="save"}'] == pytest.approx(
        sum(save["paused_seconds"] for save in saves), abs=0.01
    )
    assert sum(r'label_team_a_b="a \"quoted\" } ü # {"' in name for name in samples) == 2

    log = server.log.read_text()
    assert all(re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", line) for line in log.splitlines())
    port = re.search(r"metrics are at http://127.0.0.1:(\d+)", log)[1]
    connection = http.client.HTTPConnection("127.0.0.1", int(port), timeout=30)
    connection.request("GET", "/metrics")
    samples = samples_in(connection.getresponse().read().decode())
    assert samples['ckpt_server_requests_total{result="ok",verb="commit"}'] == 1
    assert samples["ckpt_server_received_bytes_total"] >= saves[1]["stored_bytes"]
    assert any(name.endswith('location="snap"}') for name in samples)


def test_a_file_that_is_not_for_metrics_is_left_alone(rig):
    rig.path("notes").write_text("mine\n")
    rig.ckpt("status", "--metrics-file", rig.path("notes"), code=3).says("metrics")
    assert rig.path("notes").read_text() == "mine\n"


def test_a_read_key_can_only_list_and_read(rig):
    rig.ckpt("keygen", rig.path("read-key"))
    server = rig.serve("--read-key-file", rig.path("read-key"), "--allow-restore")
    job, key, snapshot = rig.job(), ["--key-file", rig.path("read-key")], server.url("snap")
    rig.save(job, to=snapshot)
    for command in (
        ["save", "--pid", job.pid, "--to", snapshot, "--force"],
        ["migrate", "--pid", job.pid, "--to", server.url()],
        ["copy", snapshot, server.url("other")],
        ["delete", snapshot],
        ["prune", server.url(), "--keep", 0],
    ):
        assert rig.ckpt(*command, *key, code=3)["error"]["id"] == "not-permitted"
    assert len(rig.ckpt("list", server.url(), *key)["snapshots"]) == 1
    job.end()
    rig.restore(*key, source=snapshot)
    job.check()


def test_keys_and_settings_work_as_people_save_them(rig):
    server, copy = rig.serve(), rig.path("copy")
    key = rig.path("key").read_text().strip()
    copy.touch(0o600)
    for text in (key, f"{key}\r\n", f"  {key} \t\n\n", key.upper(), f"\ufeff{key}\r\n"):
        copy.write_text(text, newline="")
        rig.ckpt("list", server.url(), env={"CKPT_KEY_FILE": f" {copy}\r"})
    for text in ("", key[1:], f"{key}\n{key}\n", "0" * 64):
        copy.write_text(text)
        refused = rig.ckpt("list", server.url(), "--key-file", copy, code=3).says("key")
        assert refused["error"]["id"] == "bad-key"


def test_the_result_is_printed_even_if_the_command_is_killed_after_its_work(rig):
    job, mark = rig.job(), rig.path("saved")
    hook = f"touch {mark}; while [ -e {mark} ]; do sleep 0.05; done"
    saving = rig.spawn("save", "--pid", job.pid, "--to", rig.path(), "--json", "--after", hook)
    wait_until(mark.exists, "the hook")
    saving.kill()
    saving.wait()
    mark.unlink()
    result = json.loads(saving.communicate(timeout=60)[0])
    assert (result["ok"], result["location"]) == (True, str(rig.path()))


def test_a_save_does_not_wait_for_its_workers_exit(rig):
    job, linger = rig.job(), rig.path("linger")
    linger.touch()
    rig.stop(job, fault={"FAULT_LINGER": linger})
    assert "ckpt" in rig.strays()
    rig.restore()
    job.check()
    linger.unlink()
    rig.assert_tidy(job)


@pytest.mark.simulated
def test_status_answers_on_a_host_whose_driver_finds_no_gpu(rig):
    job = rig.job(gpu="2M", host="1M")
    without_gpu = {"SIM_GPU_DIR": rig.path("none")}
    everything = rig.ckpt("status", env=without_gpu)
    (listed,) = (one for one in everything["jobs"] if one["pid"] == job.pid)
    for shown in (listed, rig.ckpt("status", "--pid", job.pid, env=without_gpu)):
        assert [process["state"] for process in shown["processes"]] == ["unknown"]
    assert everything.ids == ["driver-failed"] and "finds no GPU" in everything.stderr

"""Runs CRIU's static zdtm tests under CRIU and under ckpt, and counts the outcomes. Run it as root.

SUITE is test/zdtm/static in a copy of CRIU's source, after `make -k -C test/zdtm`. Each test runs
as root, with PIDs, mounts, IPC, host name and network of its own. CRIU gets the options that the
test asks for. ckpt gets its defaults, and --keep-connections where CRIU gets --tcp-established
and `check` warns of outer connections. It also gets the tests that CRIU fails.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmark import absolute, make_parser
from harness import SOURCE, SUPPORT

CRIU = SOURCE / ".deps/criu/criu"
# Namespaces do not keep these from changing the host.
CHANGES_HOST = re.compile(
    r"cgroup|apparmor|selinux|binfmt|hugetlb|^rtc|uprobes|^sched_policy|conntrack"
)
SECONDS = 60


def description(test: Path) -> dict[str, str]:
    file = test.with_name(test.name + ".desc")
    text = file.read_text().replace('"', "'") if file.exists() else ""
    return dict(re.findall(r"'(\w+)'\s*:\s*'(.*?)'", text))


def is_for_the_host(test: Path) -> bool:
    flavors = description(test).get("flavor", "h").split()
    return "h" in flavors and not CHANGES_HOST.search(test.name)


def run(*command: object) -> subprocess.CompletedProcess[str]:
    """Not through pipes, which the job would keep open."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        words = [str(word) for word in command]
        status = subprocess.call(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        output.seek(0)
        return subprocess.CompletedProcess(words, status, output.read())


class Test:
    """One test's process, from its start to its own verdict."""

    def __init__(self, program: Path) -> None:
        self.about = description(program)
        self._output = Path(f"{program.name}.out")
        pid_file = Path(f"{program.name}.pid")
        run("make", f"{program.name}.cleanout")
        run("make", pid_file).check_returncode()
        self.pid = int(pid_file.read_text())

    def options(self, step: str) -> list[str]:
        return f"{self.about.get('opts', '')} {self.about.get(step, '')}".split()

    def wait_until_gone(self) -> None:
        while Path(f"/proc/{self.pid}").exists():
            time.sleep(0.01)

    def passes(self) -> bool:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)
        self.wait_until_gone()
        return self._output.exists() and b"PASS" in self._output.read_bytes()[-100:]


def under_criu(test: Test, images: Path) -> tuple[str, str]:
    images.mkdir()
    common = "--no-default-config", "--images-dir", images
    step = run(CRIU, "dump", *common, "--tree", test.pid, *test.options("dopts"))
    if step.returncode == 0:
        test.wait_until_gone()
        time.sleep(0.05)  # for its orphans to be reaped
        step = run(CRIU, "restore", *common, "--restore-detached", *test.options("ropts"))
    return "passes" if step.returncode == 0 and test.passes() else "fails", step.stdout


def under_ckpt(test: Test, snapshot: Path, ckpt: str) -> tuple[str, str]:
    has_peers = "outer-connections" in run(ckpt, "check", "--json", "--pid", test.pid).stdout
    keep = ["--keep-connections", "1m"] * (
        has_peers and "--tcp-established" in test.options("dopts")
    )
    step = run(ckpt, "save", "--quiet", "--pid", test.pid, "--to", snapshot, "--stop", *keep)
    if step.returncode != 0:
        when = "beforehand" if step.returncode == 3 else "in the pause"
        return f"is refused {when}" if test.passes() else "is lost", step.stdout
    pid_file = snapshot.with_name("pid")
    step = run(ckpt, "restore", "--quiet", "--from", snapshot, "--pidfile", pid_file)
    if step.returncode != 0:
        return "is lost", step.stdout
    test.pid = int(pid_file.read_text())
    return "passes" if test.passes() else "differs", step.stdout


def work(program: Path, tool: str) -> None:
    os.setsid()
    os.chdir(program.parent)
    run("mount", "-t", "tmpfs", "tmpfs", "/var/tmp").check_returncode()
    run("mount", "-t", "devpts", "-o", "newinstance,ptmxmode=666", "devpts", "/dev/pts")
    test, snapshot = Test(program), Path("/var/tmp/snapshot")
    result = under_criu(test, snapshot) if tool == "criu" else under_ckpt(test, snapshot, tool)
    print(json.dumps(result))


def outcome(program: Path, tool: object) -> tuple[str, str]:
    isolated = ["timeout", "--signal=KILL", SECONDS, SUPPORT / "isolate.sh"]
    done = run(*isolated, sys.executable, __file__, "--work", program, tool)
    try:
        verdict, detail = json.loads(done.stdout)
    except ValueError:
        return "hangs or does not start", done.stdout
    return verdict, detail


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("suite", type=absolute, metavar="SUITE")
    parser.add_argument("names", nargs="*", metavar="TEST")
    options = parser.parse_args()
    listed = run("make", "-s", "-C", options.suite, "--eval=names: ; @echo $(TST)", "names")
    programs = [options.suite / name for name in options.names or sorted(listed.stdout.split())]
    programs = [each for each in programs if each.exists() and is_for_the_host(each)]

    def compare(program: Path) -> tuple[str, str]:
        baseline = outcome(program, "criu")[0]
        verdict, detail = outcome(program, options.tree / "bin/ckpt")
        return verdict + " (fails under CRIU)" * (baseline != "passes"), detail

    outcomes = defaultdict(list)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for program, (verdict, detail) in zip(programs, pool.map(compare, programs), strict=True):
            outcomes[verdict].append(program.name)
            if verdict != "passes":
                print(f"{program.name} {verdict}\n{detail}".strip(), file=sys.stderr)
    for verdict, names in sorted(outcomes.items()):
        print(f"{verdict}: {len(names)}", *([] if verdict == "passes" else names))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(Path(sys.argv[2]), sys.argv[3])
    else:
        main()

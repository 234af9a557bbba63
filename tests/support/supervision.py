"""A running `ckpt run --to`."""

import json
import os
import signal
import subprocess

from harness import Job, script, signal_all, stop_tree, wait_until, wait_until_at_rest
from rig import CKPT

PREEMPTED = 75
# A save may fail where the job changes under it, but not again and again.
FAILURES_MAX = 5


class Run:
    """The job's output is in `job.log`, and ckpt's own in `errors`. Each start has new ones."""

    def __init__(self, rig, to, *options, ways=(), command=None, prefix=(), env=None, **popen):
        self.job = Job(0, rig.new_log())
        self._errors = rig.new_log()
        self._forgiven = 0
        command = command or script("supervised_job", *ways)
        words = [*prefix, CKPT, "run", "--to", to, "--json", *options, "--", *command]
        with self.job.log.open("w") as stdout, self._errors.open("w") as stderr:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            self.process = subprocess.Popen(
                list(map(str, words)),
                env=rig.environment(env, None),
                start_new_session=True,
                **defaults | {"cwd": rig.root} | popen,
            )
        rig.callback(self.kill)

    @property
    def errors(self):
        return self._errors.read_text()

    def results(self):
        lines = self.errors.split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith('{"ok"')]

    def saves(self):
        return [one["location"] for one in self.results() if one["ok"] and "paused_seconds" in one]

    def origin(self):
        """The snapshot that the job was continued from."""
        return next((one["location"] for one in self.results() if "generation" in one), None)

    def has_begun(self):
        return self.origin() or "from nothing" in self.errors

    def steps(self):
        return [int(row[2]) for row in self.job.lines("step")]

    def failures(self):
        return [one["error"] for one in self.results() if not one["ok"]]

    def forgive(self):
        """The failures so far were to be expected."""
        self._forgiven = len(self.failures())

    def until(self, condition, what):
        def has_failed():
            failures = len(self.failures()) - self._forgiven
            return self.process.poll() is not None or failures >= FAILURES_MAX

        wait_until(lambda: condition() or has_failed(), what, 120, 0.01)
        assert condition(), f"exit {self.process.returncode}: {self.errors}"
        return self

    def go_on(self, steps=2):
        wanted = len(self.steps()) + steps
        self.until(lambda: len(self.steps()) >= wanted, "steps")
        # The job's output can come before ckpt has heard that it runs.
        return self.until(self.has_begun, "its start")

    def await_steps(self, steps):
        """However many saves fail meanwhile."""
        wait_until(
            lambda: len(self.steps()) >= steps or self.process.poll() is not None,
            "steps",
            240,
            0.05,
        )
        self.forgive()
        return self.go_on(0)

    def await_saves(self, count=1):
        wanted = len(self.saves()) + count
        return self.until(lambda: len(self.saves()) >= wanted, "saves")

    def pid_of(self, word="step"):
        """As the job knows it."""
        return int(self.job.lines(word)[-1][0])

    def top(self):
        """Our PID for the job's top process, once it has been saved or restored."""
        return next(one["pid"] for one in self.results() if one["ok"])

    def silence(self):
        """Stops ckpt, and not its job. Returns once no renewal of its lease is under way."""
        self.process.send_signal(signal.SIGSTOP)
        wait_until_at_rest(self.process.pid)

    def ends(self, code, *phrases):
        assert self.process.wait(120) == code, self.errors
        assert [phrase for phrase in phrases if phrase not in self.errors] == [], self.errors
        return self

    def notice(self):
        os.killpg(self.process.pid, signal.SIGTERM)
        return self.ends(PREEMPTED)

    def kill(self):
        """As the loss of its node would."""
        if self.process.poll() is None:
            signal_all(stop_tree(self.process.pid), signal.SIGKILL)
        self.process.wait()

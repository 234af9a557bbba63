"""Watches the jobs that log "PID step N RESULT"."""

from harness import wait_until


def results(job):
    return {int(row[2]): row[3] for row in job.lines("step")}


def go_on(job, steps=50):
    wanted = len(job.lines("step")) + steps
    wait_until(lambda: len(job.lines("step")) >= wanted or not job.alive(), "more steps")
    assert job.alive(), job.log.read_text()[-3000:]


def assert_same_as_uninterrupted(start, *jobs):
    for job in jobs:
        job.end()
    assert_same_results(start(), *jobs)


def assert_same_results(plain, *jobs):
    """`plain` runs, and has not been interrupted."""
    last = max(max(results(job)) for job in jobs)
    wait_until(lambda: last in results(plain), "the uninterrupted run", 120)
    expected = results(plain)
    for job in jobs:
        assert all(expected[int(row[2])] == row[3] for row in job.lines("step"))

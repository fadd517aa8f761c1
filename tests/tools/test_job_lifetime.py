"""No job that a test or a benchmark starts outlives its starter or its time limit."""

import signal
import subprocess
import sys
from contextlib import closing

import pytest

from bench.background import Background, is_alive, wait_for
from bench.processes import Job
from harness import ROOT
from jobs import MODEL, X, Y

STARTER = """
import sys
from bench.background import Background
job = Background(sys.argv[2:])
job.await_line(sys.argv[1])
print(*job.process.members(), flush=True)
sys.stdin.read()
"""

# Like torchrun, it puts its child in a session of its own. The other child has lost its parent.
LAUNCHER = """
import subprocess, sys, time
subprocess.Popen(["sleep", "100"], start_new_session=True)
subprocess.run("sleep 100 &", shell=True)
print("launched", file=sys.stderr, flush=True)
time.sleep(100)
"""


def assert_dies_with_its_starter(first_line, command, processes):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with Job([sys.executable, "-c", STARTER, first_line, *command], cwd=ROOT, **pipes) as starter:
        members = list(map(int, starter.stdout.readline().split()))
        assert len(members) == processes
        assert all(map(is_alive, members))
        starter.signal_member(members[0], signal.SIGSTOP)  # A frozen job must end too.
        starter.kill()
        assert starter.wait() == -signal.SIGKILL
        wait_for(lambda: not any(map(is_alive, members)), 20)


def test_an_endless_training_job_dies_with_its_starter(abreast):
    options = {"x": X, "y": Y, "out": abreast.path(), "workers": 2, "epochs": 10**8}
    # These are the supervisor, the workers and the spare.
    assert_dies_with_its_starter("^epoch", abreast.command("train", MODEL, **options), 4)


def test_all_that_a_launcher_has_started_dies_with_its_starter():
    assert_dies_with_its_starter("launched", [sys.executable, "-c", LAUNCHER], 3)


def test_a_child_that_has_left_the_group_dies_even_after_its_launcher():
    with closing(Background([sys.executable, "-c", LAUNCHER])) as job:
        job.await_line("launched")
        job.process.kill()
        job.process.wait()
        assert len(orphans := job.process.members()) == 2
    assert not any(map(is_alive, orphans))


def test_a_job_is_killed_when_its_time_is_up():
    with closing(Background(["sleep", 100], seconds=0.2)) as job:
        wait_for(lambda: not is_alive(job.pid), 20)
        assert job.process.wait() == -signal.SIGKILL


def test_a_process_outside_the_job_gets_no_signal():
    with Job(["sleep", 100]) as job, Job(["sleep", 100]) as other:
        with pytest.raises(ProcessLookupError):
            job.signal_member(other.pid, signal.SIGKILL)
        job.close()
        assert (job.returncode, other.poll()) == (-signal.SIGKILL, None)

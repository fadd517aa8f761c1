"""The link test, and the ladder of transports."""

import re
import signal

import pytest

from bench import processes
from bench.background import wait_for
from harness import Abreast, assert_all_close
from jobs import MODEL, X, Y, kinds


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return Abreast(tmp_path_factory.mktemp("alone"), "cpu").train(MODEL, X, Y)


def tries(log):
    return [line.split()[0] for line in log.read_text().splitlines()]


@pytest.mark.parametrize(
    ("action", "words"),
    [("hang", "nothing has arrived"), ("corrupt", "1 of 16,384 values came through the link")],
)
def test_a_broken_transport_is_found_and_remembered(faulty, alone, action, words):
    # Worker 2 has no partner in the first round. This is its large message with worker 0.
    faulty.arm(f"worker=2 route=shm at=exchange after=1 do={action} log={(log := faulty.path())}")
    run = faulty.train(MODEL, X, Y, workers=3, timeout=3)
    (event,) = kinds(run, "link")
    assert event["step"] == 0
    assert words in event["message"]
    ends = re.search(r"shared memory failed: between (cpu:\d+) .* and (cpu:\d+)", event["message"])
    assert set(ends.groups()) == {run.report["devices"][0]["name"]}, "workers 0 and 2 share a core"
    for part in ["Using Gloo instead", "passes through sockets", "lasting fix", "Gloo passed"]:
        assert part in run.stderr
    assert run.report["transport"] == "gloo"
    assert_all_close(run.weights, alone.weights)

    again = faulty.train(MODEL, X, Y, workers=3)
    assert "shared memory is not tried, because it failed" in again.stderr
    assert (again.report["transport"], tries(log)) == ("gloo", ["shm"])

    faulty.arm("at=nowhere")
    for options in [{"forget_links": True}, {}]:
        mended = faulty.train(MODEL, X, Y, workers=3, **options)
        assert (mended.report["transport"], mended.report["events"]) == ("shm", [])


def test_an_attempt_that_was_cut_short_is_not_made_again(faulty):
    faulty.arm(f"worker=1 route=shm at=connect do=hang log={(log := faulty.path())}")
    job = faulty.start(MODEL, X, Y, workers=2)
    wait_for(lambda: log.exists() and tries(log))
    job.signal_all(signal.SIGKILL)
    job.finish(-signal.SIGKILL)
    run = faulty.train(MODEL, X, Y, workers=2)
    assert "ended in the middle of testing it" in run.stderr
    assert (run.report["transport"], tries(log)) == ("gloo", ["shm"])


def test_a_kill_in_the_link_test_is_not_the_transports_fault(faulty):
    faulty.arm(f"worker=1 at=exchange do=kill once={faulty.path()}")
    for restarts in (1, 0):
        run = faulty.train(MODEL, X, Y, workers=2)
        assert (run.report["transport"], len(kinds(run, "restarted"))) == ("shm", restarts)


def test_the_users_transport_is_not_replaced(faulty):
    faulty.arm("worker=0 at=all_reduce do=corrupt")
    run = faulty.train(MODEL, X, Y, workers=2, transport="shm", status=4)
    assert re.search("no other transport is left: .* an all-reduce corrupted", run.stderr)


def test_nowhere_to_remember_is_a_warning(abreast):
    abreast.variables["XDG_STATE_HOME"] = abreast.as_argument(X)
    assert "will not be remembered" in abreast.train(MODEL, X, Y, workers=2).stderr


def test_a_tiny_dev_shm_does_not_stop_a_job(abreast, own_mounts):
    script = 'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"'
    command = abreast.command("train", MODEL, x=X, y=Y, workers=2, out=(out := abreast.path()))
    processes.run([*own_mounts, "sh", "-c", script, "sh", *command], check=True, timeout=120)
    assert '"transport": "shm"' in (out / "report.json").read_text()

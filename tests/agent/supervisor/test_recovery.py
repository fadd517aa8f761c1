"""Workers that die, freeze or get stuck, and the runs that go on regardless."""

import re
import signal
import time

import pytest

from bench.background import is_alive, wait_for
from harness import BUILD, CORES, Abreast, assert_all_close
from jobs import MODEL, PIPELINE, REPLICAS, SECOND, X, Y, assert_identical, kinds

PLANS = {"replicas": REPLICAS, "pipeline": PIPELINE}
OFTEN = {"checkpoint_every": "7steps"}
ENDLESS = REPLICAS | {"epochs": 10**8}

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    abreast = Abreast(tmp_path_factory.mktemp("undisturbed"), "cpu")
    return {name: abreast.train(MODEL, X, Y, **plan) for name, plan in PLANS.items()}


POINTS = [
    ("replicas", "worker=1 at=start", "at start-up"),
    ("replicas", "worker=1 at=all_reduce after=70", r"in step \d+: .*in all_reduce"),
    ("pipeline", "worker=0 at=exchange after=200", rf"in step \d+: .*in exchange.* with {SECOND}"),
    ("pipeline", "worker=0 at=write after=70", r"in step \d+: .*saving"),
]


@pytest.mark.parametrize(("action", "words"), [("kill", "SIGKILL"), ("stop", "frozen")])
@pytest.mark.parametrize(("plan", "point", "where"), POINTS)
def test_killed_or_frozen_anywhere_it_ends_the_same(
    faulty, undisturbed, plan, point, where, action, words
):
    faulty.arm(f"{point} do={action} once={faulty.path()}")
    run = faulty.train(MODEL, X, Y, timeout=3, **PLANS[plan], **OFTEN)
    (fault,) = kinds(run, "fault")
    assert fault["device"] == run.report["devices"][int(point[7])]["name"]
    assert words in fault["message"]
    assert re.search(where, fault["message"])
    assert (kinds(run, "restarted")[0]["step"] > 0) == ("start" not in point)
    assert_identical(run, undisturbed[plan])
    samples = [[d["samples"] for d in r.report["devices"]] for r in (run, undisturbed[plan])]
    assert samples[0] == samples[1]
    assert not list(run.out.rglob(".*"))


@pytest.mark.parametrize(
    ("point", "doing"),
    [
        ("at=compute after=20 do=hang", "computing 'head'"),
        ("at=input after=40 do=hang", "waiting for input"),
        ("at=all_reduce after=70 do=hang-after", "in all_reduce"),
    ],
)
def test_names_the_one_that_is_stuck_and_not_those_who_wait(faulty, point, doing):
    faulty.arm(f"worker=1 {point}")
    options = {"workers": 3, "timeout": 3, "max_restarts": 0, "epochs": 9}
    run = faulty.train(MODEL, X, Y, status=4, **options)
    (error,) = re.findall("^error: .*", run.stderr, re.M)
    assert re.match(rf"error: {SECOND} on \S+ \(process \d+\), in step \d+: .*alive but", error)
    assert doing in error
    assert run.report["status"] == "failed"


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("broadcast", f"{SECOND} called broadcast of 12 B"),
        ("resize", f"{SECOND} called all_reduce of 12 B"),
        ("leave", "has finished, while"),
    ],
)
def test_different_collectives_are_named_and_not_retried(faulty, transport, action, words):
    faulty.arm(f"worker=1 at=compute after=5 do={action}")
    run = faulty.train(MODEL, X, Y, status=1, workers=3, transport=transport)
    assert re.search(f"^error: {SECOND} on .*{words}", run.stderr, re.M)
    assert not kinds(run, "restarted")


def test_a_slow_step_and_a_long_validation_and_checkpoint_raise_no_alarm(faulty):
    # The first is shorter than the deadline. The others are longer, but get on all the while.
    slow_step = "worker=1 at=compute after=3 do=sleep:1.5"
    validation = "worker=1 at=compute after=10 times=4 do=sleep:1"
    faulty.arm(f"{slow_step};{validation};worker=0 at=write times=8 do=sleep:0.5")
    run = faulty.train(MODEL, X, Y, timeout=3, **(REPLICAS | {"epochs": 1}))
    assert run.report["events"] == []


def test_suspending_the_whole_job_raises_no_alarm(abreast):
    job = abreast.start(MODEL, X, Y, timeout=3, **ENDLESS)
    job.await_line("^epoch")
    workers = job.workers()
    job.signal_all(signal.SIGSTOP)
    time.sleep(4)
    job.process.send_signal(signal.SIGCONT)  # a little before its workers
    time.sleep(0.3)
    job.signal_all(signal.SIGCONT)
    job.read = len(job.lines) + 100
    job.await_line("^epoch")
    assert job.workers() == workers
    assert "warning" not in job.stderr


def test_a_device_that_keeps_failing_is_dropped(faulty, undisturbed):
    faulty.arm(f"core={CORES[1]} at=compute after=12 do=crash")
    run = faulty.train(MODEL, X, Y, **REPLICAS, **OFTEN)
    assert [event["device"] for event in kinds(run, "fault", "dropped")] == [SECOND] * 4
    assert_all_close(run.weights, undisturbed["replicas"].weights)
    kept, lost = (device["samples"] for device in run.report["devices"])
    assert kept + lost == 6 * 300
    assert lost > 0


def test_a_placement_that_has_lost_its_device_is_refused(faulty):
    faulty.arm(f"core={CORES[1]} at=start do=kill")
    run = faulty.train(MODEL, X, Y, status=4, **PIPELINE)
    assert f"{SECOND} is lost, and --place norm..head={SECOND} cannot be obeyed" in run.stderr


def test_restarts_are_bounded(faulty):
    faulty.arm("worker=0 at=compute do=kill")
    run = faulty.train(MODEL, X, Y, status=4, max_restarts=1, **REPLICAS)
    assert len(kinds(run, "restarted")) == 1
    assert "--max-restarts 1" in run.stderr


def test_a_loss_that_is_not_finite_is_not_retried_or_saved(abreast):
    x = X.copy()
    x[70] = float("nan")
    run = abreast.train(
        MODEL, x, Y, status=5, no_shuffle=True, checkpoint_every="1step", **REPLICAS
    )
    assert not kinds(run, "restarted")
    assert max((run.out / "checkpoints").iterdir()).name == "step-000000002"


def test_a_worker_that_will_not_die_is_left_behind(abreast):
    abreast.variables |= {
        "LD_PRELOAD": str(BUILD / "tests" / "libunkillable.so"),
        "TEST_UNKILLABLE": str(abreast.folder),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    job = abreast.start(MODEL, X, Y, timeout=3, **ENDLESS)
    job.await_line("^epoch")
    victim = job.workers()[1]
    (abreast.folder / str(victim)).touch()
    job.signal_worker(victim, signal.SIGSTOP)
    job.await_line(f"^warning: {SECOND}: the device is lost: its worker will not die")
    job.await_line("^epoch")
    assert len(job.workers()) == 2
    assert victim in job.workers()
    job.signal_all(signal.SIGINT)
    job.finish(130)


@pytest.mark.parametrize("plan", PLANS)
def test_after_the_supervisor_is_killed_the_same_command_ends_the_same(faulty, undisturbed, plan):
    flag = faulty.path()
    faulty.arm(f"worker=0 at=write after=70 do=hang once={flag}")
    options = PLANS[plan] | OFTEN | {"out": faulty.path()}
    job = faulty.start(MODEL, X, Y, **options)
    wait_for(flag.exists)
    job.process.kill()
    job.finish(-signal.SIGKILL)
    assert (options["out"] / "checkpoints" / ".draft").exists()
    run = faulty.train(MODEL, X, Y, **options)
    assert kinds(run, "resumed")[0]["step"] > 0
    assert_identical(run, undisturbed[plan])


@pytest.mark.parametrize(("after", "step"), [(15, {12, 13}), (11, {10})])
def test_sigterm_finishes_the_step_and_saves(faulty, undisturbed, after, step):
    """In an epoch, and in the validation after one."""
    signalled = f"worker=1 at=compute after={after} once={faulty.path()} do=terminate"
    faulty.arm(f"{signalled};worker=0 at=compute after={after} times=2 do=sleep:0.5")
    options = REPLICAS | {"out": faulty.path()}
    first = faulty.train(MODEL, X, Y, status=143, **options)
    assert (first.report["status"], first.model.exists()) == ("interrupted", False)
    assert first.report["steps"] in step
    assert f"goes on from the checkpoint of step {first.report['steps']}" in first.stderr
    assert_identical(faulty.train(MODEL, X, Y, **options), undisturbed["replicas"])


def test_a_second_ctrl_c_exits_at_once(abreast):
    job = abreast.start(MODEL, X, Y, timeout=1000, **ENDLESS)
    job.await_line("^epoch")
    workers = job.workers()
    job.signal_worker(workers[0], signal.SIGSTOP)  # so that the step cannot finish
    job.signal_all(signal.SIGINT)
    job.await_line("finishing the step")
    job.signal_all(signal.SIGINT)
    job.finish(130)
    assert not any(map(is_alive, workers))

"""How soon a fault is named and mended, what watching costs, and whether it cries wolf."""

import json
import signal
import statistics
import time
from contextlib import ExitStack, closing
from pathlib import Path

from bench import loops, soak_jobs
from bench.background import Background, private_bytes, processor_seconds, wait_for
from bench.planning import busy_process
from bench.replicas import rice_data, rice_job
from bench.runner import BUILD, MIB, Bench

FOR_EVER = 10**9
WORKER_WITH_FAULTS = BUILD / "tests" / "faulty" / "abreast"


def time_signal(bench: Bench, job: list[object], number: int) -> tuple[float, float]:
    """The seconds until the worker is named, and from then until an epoch ends again."""
    with closing(Background(bench.command(job, bench.new_folder()))) as running:
        running.await_line("^epoch 40/")
        victim = running.workers()[1]
        sent = time.monotonic()
        running.signal_worker(victim, number)
        named = running.await_line(rf"^warning: .*\(process {victim}\)")
        running.await_line("starts again")
        return named - sent, running.await_line("^epoch") - named


def time_fault(bench: Bench, job: list[object], action: str, words: str) -> float:
    """The first figure, for what no signal can cause."""
    log = bench.new_folder().with_suffix(".log")
    fault = {"TEST_FAULTS": f"worker=1 at=compute after=80 do={action} log={log}"}
    command = bench.command(job, bench.new_folder(), WORKER_WITH_FAULTS)
    with closing(Background(command, fault)) as running:
        named = running.await_line(rf"^(warning|error): .*{bench.devices(1)}.*{words}")
    return named - float(log.read_text().split()[1])


def time_script(bench: Bench, form: str) -> tuple[float, float]:
    """The seconds from the start, and from a kill, until an epoch of ten tiny steps ends."""
    options = ["--devices", bench.devices(0, 1), "--out", bench.new_folder(), "--epochs", FOR_EVER]
    began = time.monotonic()
    with closing(Background([*soak_jobs.script(form), *options])) as running:
        started = running.await_line("^epoch") - began
        time.sleep(8)  # A spare process takes a few seconds to load its libraries.
        sent = time.monotonic()
        running.signal_worker(running.workers()[1], signal.SIGKILL)
        running.await_line("starts again")
        return started, running.await_line("^epoch") - sent


def faults(bench: Bench) -> None:
    # An epoch is two steps, so that its line shows at once when training goes on.
    job = [*rice_job(bench, rice_data(bench, samples=512), 256, FOR_EVER, 0, 1)]
    rounds = range(bench.runs)
    restarts: list[float] = []
    for title, number, target in [("died", signal.SIGKILL, 1), ("is frozen", signal.SIGSTOP, 3)]:
        named, restarted = zip(*(time_signal(bench, job, number) for _ in rounds), strict=True)
        bench.at_most(f"Seconds to name a worker that {title}", max(named), target)
        restarts += restarted
    slowest = max(time_fault(bench, job, "broadcast", "broadcast") for _ in rounds)
    bench.at_most("Seconds to name a worker that called another collective", slowest, 2)
    bench.at_most("Seconds from naming it to training again", max(restarts), 1)

    _, resumed = zip(*(time_script(bench, "fit") for _ in rounds), strict=True)
    bench.at_most("Seconds from a kill to training again, under fit", max(resumed), 1)
    started, resumed = zip(*(time_script(bench, "loop") for _ in rounds), strict=True)
    bench.at_most(
        "Seconds from a kill to training again in a loop, against its start-up",
        statistics.median(resumed),
        round(statistics.median(started), 2),
    )


def watching(bench: Bench) -> None:
    """Runs differ by far more than the cost, so each part of that is timed, or bounded."""
    data = rice_data(bench)
    job = rice_job(bench, data, 10_000, FOR_EVER, 0, 1)
    out = bench.new_folder()
    with closing(Background(bench.command(job, out))) as running:
        start = running.await_line(r"^epoch 1/\d+  \S+ s ")
        workers = running.workers()

        # The workers' other threads load the data, as they would with nothing watching.
        helpers = [
            (pid, int(name.parent.name))
            for pid in workers
            for name in Path(f"/proc/{pid}/task").glob("*/comm")
            if name.read_text().startswith("abreast:")
        ]

        def beside_the_steps() -> float:
            return processor_seconds(running.pid) + sum(processor_seconds(*x) for x in helpers)

        before = beside_the_steps()
        wait_for((out / "report.json").exists, 300, pause=0.5)  # it comes with a checkpoint
        time.sleep(1)
        # Replicas wait for each other, so time taken from either core is lost to both.
        threads = (beside_the_steps() - before) / (time.monotonic() - start)
    report = json.loads((out / "report.json").read_text())

    def step_seconds(*options: object) -> float:
        small = [*rice_job(bench, data, 2, 200, 0, 1), "--shares", "even", *options]
        return 2 / statistics.median(
            bench.abreast(small).samples_per_second for _ in range(bench.runs)
        )

    # A step of two samples does as much bookkeeping as any, and cannot take less than that.
    bookkeeping = step_seconds() * report["samples_per_second"] / 10_000
    pause = step_seconds("--checkpoint-every", "1step")
    print(
        f"\nWatching: {threads:.3%} in other threads, at most {bookkeeping:.3%} in bookkeeping, "
        f"and at most {pause * 1000:.1f} ms in each checkpoint or mirror"
    )
    cost = threads + bookkeeping + pause / max(5, 400 * pause)  # as CheckpointSchedule has it
    bench.at_most("Watching and recovery of replicas: per cent of throughput", 100 * cost, 1)
    bench.at_most("Seconds in the link test", report["link_test_seconds"], 0.5)


def mirroring(bench: Bench) -> None:
    """A checkpoint would stand in for a mirror, so there are none."""
    for title, options, target in [
        ("replicas", [], 1),
        ("mirrored shards", ["--memory-limit", loops.SMALL_LIMIT], 3),
    ]:
        options += ["--checkpoint-every", "60min"]
        shares = [
            float(loops.run_script(bench.devices(0, 1), "loop_gaps", [], *options))
            for _ in range(bench.runs)
        ]
        bench.at_most(
            f"A Llama loop's {title}: per cent of the time spent on recovery",
            100 * statistics.median(shares),
            target,
        )


def take_up(bench: Bench) -> None:
    """One core is crowded while the job measures it, and free from then on."""
    job = rice_job(bench, rice_data(bench, samples=20_000), 256, FOR_EVER, 0, 1)
    with ExitStack() as stack:
        with ExitStack() as crowd:
            for _ in range(12):
                crowd.enter_context(busy_process(bench.cores[1], after_seconds=0))
            running = stack.enter_context(
                closing(Background(bench.command(job, bench.new_folder())))
            )
            freed = running.await_line("^warning: .* it is idle")
        taken = running.await_line(r"^batch 256 = .* \+ ", 600)
    print(f"\nA device that was slow at the start was taken up after {taken - freed:.0f} s")


def overload(bench: Bench) -> None:
    job = rice_job(bench, rice_data(bench), 256, FOR_EVER, 0, 1)
    with ExitStack() as stack:
        for core in 6 * bench.cores:
            stack.enter_context(busy_process(core, after_seconds=0))
        out = bench.new_folder()
        running = stack.enter_context(closing(Background(bench.command(job, out))))
        running.await_line("^epoch", 300)
        processes = [running.pid, *running.workers()]
        minutes = []
        for _ in range(10):
            time.sleep(60)
            minutes.append(sum(map(private_bytes, processes)) / MIB)
        running.process.terminate()
        running.finish(128 + signal.SIGTERM)
    print("\nOverloaded, MiB of private memory by minute:", *(f"{size:.1f}" for size in minutes))
    events = json.loads(Path(out, "report.json").read_text())["events"]
    alarms = [event for event in events if event["kind"] in {"fault", "link", "restarted"}]
    bench.at_most("Overloaded for 10 minutes: false alarms", len(alarms), 0)
    # By then it has taken its first checkpoint. Allocators keep pages, so allow them one MiB.
    bench.at_most("The same: MiB of growth after minute 3", minutes[-1] - minutes[2], 1)

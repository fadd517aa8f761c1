"""Several hosts, in network namespaces; and data and jobs of full size."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
from safetensors.numpy import load_file

from bench.background import Background, private_bytes
from bench.network import Network, can_make_hosts
from bench.planning import dense_job
from bench.replicas import rice_data, rice_job
from bench.runner import MALLOC_SETTINGS, MIB, Bench, Command, Result, fastest, run_together


@contextmanager
def two_hosts(bench: Bench, bits_per_second: int) -> Iterator[Network]:
    (folder := bench.new_folder()).mkdir()
    with Network(folder, ["alpha", "beta"]) as network:
        network.limit_rate(bits_per_second)
        yield network


def across(bench: Bench, network: Network, job: Command, reasons: set[str]) -> Result:
    """A core on each host. `reasons` gets what the report says of the plan."""
    out = bench.new_folder()
    meeting = ["--coordinator", f"{network.hosts[0].address}:2222", "--hosts", 2]
    commands = []
    for rank, host in enumerate(network.hosts):
        own = ["--host-rank", rank, "--devices", bench.devices(rank)]
        commands.append([*host.prefix, *bench.command([*job, *meeting, *own], out)])
    run_together(commands, {"ABREAST_TOKEN": "for the benchmark"})
    report = json.loads((out / "report.json").read_text())
    reasons.update(e["message"] for e in report["events"] if e["kind"] in {"idle", "advice"})
    return Result.of([report])


def gigabit(bench: Bench) -> None:
    title = "Rice, batch 10,000, on two hosts at 1 Gbit/s"
    data = rice_data(bench)
    job = [bench.rice_model, *data, "--batch-size", 10_000, "--steps", 16]
    apart = [rice_job(bench, data, 5_000, 16, core) for core in (0, 1)]
    theirs = [*data, "--batch-size", 10_000, "--steps", 4, "--interface", "wire"]
    with two_hosts(bench, 10**9) as network:
        entrants: dict[str, Callable[[], Result]] = {
            "Abreast": partial(across, bench, network, job, set()),
            "independent runs": partial(bench.abreast, *apart),
        }
        hosts = [host.prefix for host in network.hosts]
        for setting, environment in MALLOC_SETTINGS.items():
            entrants[f"PyTorch DDP, {setting}"] = partial(
                bench.peer, "module_torch", 2, theirs, environment, prefixes=hosts
            )
        results = bench.medians(title, entrants)
    for name, target in [("independent runs", 0.9), ("PyTorch DDP", 1.7)]:
        ratio = results["Abreast"].samples_per_second / fastest(results, name).samples_per_second
        bench.at_least(f"{title}: speed over {name}", ratio, target)


def slow_network(bench: Bench) -> None:
    title = "Eight Dense 2048, batch 256, on two hosts at 100 Mbit/s"
    job = dense_job(bench, [2048] * 9, 256, 10)
    reasons: set[str] = set()
    with two_hosts(bench, 10**8) as network:
        entrants: dict[str, Callable[[], Result]] = {
            "Abreast": partial(across, bench, network, job, reasons),
            "one host": partial(bench.abreast, [*job, "--devices", bench.devices(0)]),
        }
        ours, alone = (r.samples_per_second for r in bench.medians(title, entrants).values())
    for reason in sorted(reasons):
        print(f"  The report says: {reason}")
    bench.at_least(f"{title}: speed over one host", ours / alone, 0.95)
    bench.at_least("The same: reasons in the reports", len(reasons), 1)


def hosts(bench: Bench) -> None:
    if not can_make_hosts():
        return bench.skip("Two hosts", "it needs the right to make network namespaces")
    gigabit(bench)
    return slow_network(bench)


def peak_private_bytes(bench: Bench, samples: int) -> int:
    job = [bench.rice_model, *rice_data(bench, samples), "--batch-size", 10_000]
    job += ["--devices", bench.devices(0, 1), "--shares", "even"]
    peak = 0
    with closing(Background(bench.command(job, bench.new_folder()))) as running:
        while running.process.poll() is None:
            peak = max([peak, *map(private_bytes, running.workers())])
            time.sleep(0.05)
        print(f"  {samples:,} series: {peak / MIB:.1f} MiB, {running.finish().splitlines()[-1]}")
    return peak


def full_size(bench: Bench) -> None:
    print("\nRice, one epoch: a worker's peak private memory")
    sizes = [250_000, 2_500_000]
    tenth, whole = (peak_private_bytes(bench, samples) for samples in sizes)
    bench.at_most(
        "Rice, 2.5 million series: MiB of private memory above a tenth of them",
        (whole - tenth) / MIB,
        round(8 * (sizes[1] - sizes[0]) / MIB, 1),  # the shuffle order
    )


def many_workers(bench: Bench) -> None:
    job = [bench.rice_model, *rice_data(bench), "--batch-size", 256, "--steps", 10]
    job += ["--optimizer", "sgd", "--shares", "even"]
    states = []
    for count in (1, 32):
        out = bench.new_folder()
        devices = bench.devices(*(index % 2 for index in range(count)))
        began = time.monotonic()
        run_together([bench.command([*job, "--devices", devices], out)], {})
        print(f"Ten steps on {count} workers, start-up included: {time.monotonic() - began:.1f} s")
        states.append(load_file(max(out.glob("checkpoints/*/state.safetensors"))))
    alone, together = states
    error = max(np.abs(together[k] - alone[k]).max() / np.abs(alone[k]).max() for k in alone)
    bench.at_most("32 workers: millionths of difference from one's weights", error * 1e6, 100)

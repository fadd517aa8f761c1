"""Runs that suffer seeded faults must end as undisturbed ones do, bit for bit.

`python -m bench.soak cpu replicas 20 7` runs one of them, with 20 faults from the seed 7.
"""

import itertools
import json
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

from bench import processes, soak_jobs
from bench.background import Background
from bench.network import Network, can_make_hosts
from bench.runner import ROOT, Bench, Command, run_together
from bench.soak_faults import HostFaults, Tally, WorkerFaults

FOR_EVER = 10**6
HOSTS = ["alpha", "beta", "gamma"]
# By where the job runs, and by its kind.
FAULTS = {
    ("cpu", "replicas"): 170,
    ("cpu", "shards"): 130,
    ("cpu", "pipeline"): 130,
    ("cpu", "fit"): 50,
    ("cpu", "loop"): 30,
    ("cpu", "pooled"): 20,
    ("emulated", "replicas"): 70,
    ("emulated", "shards"): 60,
    ("emulated", "pipeline"): 60,
    ("emulated", "fit"): 20,
    ("emulated", "loop"): 10,
    ("hosts", "replicas"): 110,
    ("hosts", "shards"): 70,
    ("hosts", "pipeline"): 70,
}


class Soak:
    def __init__(self, folder: Path, place: str, network: Network | None) -> None:
        self.folder, self.network = folder, network
        cores = sorted(os.sched_getaffinity(0))
        self.devices = (
            ["gpu:0", "gpu:1"] if place == "emulated" else [f"cpu:{c}" for c in cores[:2]]
        )
        self.job: Command = []
        self.saving: Command = []
        self.outs = self.new_outs()

    def new_outs(self) -> list[Path]:
        return [Path(tempfile.mkdtemp(dir=self.folder)) for _ in (HOSTS if self.network else [0])]

    def command(self, rank: int, out: Path, epochs: int) -> Command:
        job = [*self.job, "--out", out, "--epochs", epochs]
        if not self.network:
            return [*job, "--devices", ",".join(self.devices)]
        hosts = self.network.hosts
        job += ["--coordinator", f"{hosts[0].address}:2222", "--hosts", len(hosts)]
        # The timeout only shortens the wait for a silent host.
        job += ["--host-rank", rank, "--timeout", 3, "--wait-for-hosts", 60]
        return [*hosts[rank].prefix, *job, "--devices", self.devices[rank % 2]]

    def finish(self, outs: list[Path], epochs: int) -> Path:
        run_together([self.command(rank, out, epochs) for rank, out in enumerate(outs)], {})
        return outs[0]

    def pin(self, kind: str) -> None:
        if kind in {"fit", "loop", "pooled"}:
            self.job = soak_jobs.script(kind)
            return
        job = soak_jobs.command_line(self.folder)
        self.job = [*job, "--shares", "3,2,2" if self.network else "3,2"]
        if kind == "replicas":
            return
        plan = json.loads((self.finish(self.new_outs(), 1) / "plan.json").read_text())
        plan["shard_optimizer"] = kind == "shards"
        if kind == "pipeline":
            (whole,) = plan["stages"]
            nodes, count = whole["nodes"], len(whole["replicas"])
            parts = [[node] for node in nodes[: count - 1]] + [nodes[count - 1 :]]
            plan["micro_batch_size"] = 16
            plan["stages"] = [
                whole | {"nodes": part, "replicas": [{"device": device, "share": 16}]}
                for device, part in enumerate(parts)
            ]
        (self.folder / "plan.json").write_text(json.dumps(plan))
        self.job = [*job, "--plan", self.folder / "plan.json"]

    def start(self, rank: int, is_empty: bool = False) -> Background:
        if is_empty:
            self.outs[rank] = self.new_outs()[0]
        return Background([*self.command(rank, self.outs[rank], FOR_EVER), *self.saving])

    def disturb(self, faults: int, rng: random.Random) -> Tally:
        tally = Tally()
        # In every other run, some of the faults strike while a checkpoint is being written.
        savings = itertools.cycle([["--checkpoint-every", "7steps"], []])
        while (left := faults - count(tally.faults)) > 0:
            self.saving = next(savings)
            if self.network:
                HostFaults(self.network, self.start, rng, tally).run(min(left, 10))
                continue
            with closing(self.start(0)) as job:
                WorkerFaults(job, rng, tally).run(left - 1)
        return tally

    def saved_steps(self) -> int:
        checkpoints = [x for out in self.outs for x in out.glob("checkpoints/step-*")]
        return max(int(path.name.removeprefix("step-")) for path in checkpoints)


def count(faults: Mapping[str, int]) -> int:
    return sum(faults.values()) - faults.get("of those, in a recovery", 0)


def outcome(out: Path) -> dict[str, bytes]:
    """A sample that was skipped, or seen twice, would change all of it."""
    state = load_file(max(out.glob("checkpoints/step-*")) / "state.safetensors")
    tensors = {name: x.tobytes() for name, x in state.items() if not name.startswith("own/")}
    return tensors | {"history": (out / "history.csv").read_bytes()}


def soak_here(place: str, kind: str, faults: int, seed: int) -> dict[str, Any]:
    """A hang, or a process that is left behind, raises an error."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(XDG_STATE_HOME=str(folder), ABREAST_TOKEN="for the soak")
        network = stack.enter_context(Network(folder, HOSTS)) if place == "hosts" else None
        soak = Soak(folder, place, network)
        soak.pin(kind)
        tally = soak.disturb(faults, random.Random(seed))
        steps = soak.saved_steps()
        epochs = steps // soak_jobs.STEPS_AN_EPOCH + 2
        resumed = soak.finish(soak.outs, epochs)
        events = json.loads((resumed / "report.json").read_text())["events"]
        if [event["step"] for event in events if event["kind"] == "resumed"] != [steps]:
            raise RuntimeError(f"the rerun did not go on from step {steps}: {events}")
        ours, theirs = outcome(resumed), outcome(soak.finish(soak.new_outs(), epochs))
    return vars(tally) | {"differing": [name for name in theirs if ours[name] != theirs[name]]}


def soak_apart(place: str, kind: str, faults: int, seed: int) -> dict[str, Any]:
    """The same in a process of its own, which has the emulator's cards if it needs them."""
    command: Command = [sys.executable, "-m", "bench.soak", place, kind, faults, seed]
    if place == "emulated":
        command = [sys.executable, ROOT / "tools" / "emulator.py", "--count", 2, "--", *command]
    done = processes.run(command, text=True, check=True, cwd=ROOT, timeout=1700)
    return dict(json.loads(done.stdout))


def soak(bench: Bench) -> None:
    print("\nSoak")
    total: Counter[str] = Counter()
    wrong = 0
    jobs = [(*job, faults, seed) for seed, (job, faults) in enumerate(FAULTS.items())]
    if not can_make_hosts():
        bench.skip("Soak on hosts", "it needs the right to make network namespaces")
        jobs = [job for job in jobs if job[0] != "hosts"]
    # A job mostly waits for its fault to be noticed, so two run at a time.
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(soak_apart, *job) for job in jobs]
        for (place, kind, *_), run in zip(jobs, runs, strict=True):
            if error := run.exception():
                print(f"  {place}, {kind}: {error}", flush=True)
                wrong += 1
                continue
            result = run.result()
            total.update(result["faults"])
            wrong += bool(result["differing"])
            repeated = result["repeated_steps"]
            print(
                f"  {place}, {kind}: {result['faults']}; differing: {result['differing']}; "
                f"{repeated.count(0)} of {len(repeated)} single faults repeated no finished step",
                flush=True,
            )
    print(f"  In all: {dict(total)}")
    bench.at_most(
        f"Soak of {count(total):,} faults: runs that fail, or differ in any bit", wrong, 0
    )


if __name__ == "__main__":
    print(json.dumps(soak_here(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))))

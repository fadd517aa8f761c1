"""Runs a command on emulated GPUs. docs/emulator.md says what that shows."""

import argparse
import json
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

BUILD = Path(os.environ.get("ABREAST_BUILD", Path(__file__).resolve().parent.parent / "build"))
LIBRARY = BUILD / "tests" / "emulator" / "libcuda.so.1"
ABSENT = "the emulator is not built: `make test` does that, given a PyTorch for CUDA 13"
SKIPPED = 77  # as CTest has it
COUNTERS = ("launches", "waits", "copies", "collectives")
MIB, GIB = 2**20, 2**30


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 86 for 8.6
    memory_bytes: int
    # What each takes of that, outside PyTorch's allocator.
    context_bytes: int = 320 * MIB
    cublas_bytes: int = 64 * MIB
    cudnn_bytes: int = 256 * MIB
    communicator_bytes: int = 128 * MIB

    def scaled_down(self, factor: int) -> "Card":
        sizes = {key: size // factor for key, size in asdict(self).items() if "bytes" in key}
        return replace(self, **sizes)


CARDS = {
    "GTX1060": Card("Emulated GeForce GTX 1060", 61, 6 * GIB),  # for which CUDA 13 has no code
    "RTX2060": Card("Emulated GeForce RTX 2060", 75, 6 * GIB),
    "RTX2070": Card("Emulated GeForce RTX 2070", 75, 8 * GIB),
    "T4": Card("Emulated Tesla T4", 75, 15 * GIB),
    "A100": Card("Emulated A100", 80, 40 * GIB, communicator_bytes=544 * MIB),
    "H100": Card("Emulated H100", 90, 80 * GIB, 512 * MIB, communicator_bytes=688 * MIB),
}


@dataclass(frozen=True)
class Intruder:
    """Another program, which comes once a process has waited for its card so often."""

    card: int
    bytes: int
    after_waits: int = 0


@dataclass(frozen=True)
class LinkFault:
    route: str  # pcie, nvlink, shm or socket
    effect: str  # hang, fail, corrupt or crash
    cards: Sequence[int] = ()  # two, or none for any pair
    after_calls: int = 0  # in each process
    once: bool = False  # and never in a later process


@dataclass(frozen=True)
class Machine:
    cards: Sequence[Card]
    nvlinks: Sequence[tuple[int, int]] = ()
    intruders: Sequence[Intruder] = ()
    link_faults: Sequence[LinkFault] = ()
    nvml_fault: str = ""  # stuck or mismatch


@dataclass(frozen=True)
class Connection:
    cards: tuple[int, int]
    route: str
    interface: str


def read_ledger(file: Path) -> tuple[int, ...]:
    """One process's COUNTERS."""
    return struct.unpack_from(f"{len(COUNTERS)}q", file.read_bytes())


class Emulator:
    """One machine, for all processes that have its `variables`."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        self.folder = folder
        self.machine = machine
        for name in ("processes", "wire"):
            (folder / name).mkdir(parents=True)
        (folder / "machine.json").write_text(json.dumps(asdict(machine)))

    @property
    def variables(self) -> dict[str, str]:
        libraries = [str(LIBRARY.parent), os.environ.get("LD_LIBRARY_PATH")]
        count = len(self.machine.cards)
        return {
            "EMULATED_MACHINE": str(self.folder),
            "EMULATED_GPUS": str(count),  # for a script that wants to know
            "LD_PRELOAD": str(LIBRARY),
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),  # for NVML
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
            # Kernels that PyTorch writes with Triton cannot run here, and none should be kept.
            "TORCH_DISABLE_NATIVE_JIT": "1",
            "CUDA_CACHE_DISABLE": "1",
            "USE_PYTORCH_KERNEL_CACHE": "0",
        }

    def lines(self, name: str) -> list[str]:
        file = self.folder / name
        return file.read_text().splitlines() if file.exists() else []

    def violations(self) -> list[str]:
        return self.lines("violations")

    def connections(self) -> list[Connection]:
        """Each pair of each communicator that NCCL has made, in order."""
        rows = (line.split(" ") for line in self.lines("connections"))
        return [Connection((int(a), int(b)), route, interface) for a, b, route, interface in rows]

    def counts(self) -> dict[str, int]:
        """The most that any process has asked of its card."""
        rows = [read_ledger(file) for file in (self.folder / "processes").iterdir()]
        return {name: max((row[i] for row in rows), default=0) for i, name in enumerate(COUNTERS)}


def run(machine: Machine, command: Sequence[str]) -> dict[str, int]:
    """Returns the counts, or exits as the command failed."""
    with tempfile.TemporaryDirectory(prefix="emulator-") as folder:
        emulator = Emulator(Path(folder), machine)
        # Nothing that it learns of these cards' links may be taken for the real ones'.
        variables = os.environ | emulator.variables | {"XDG_STATE_HOME": folder}
        dying_with_us = ["setpriv", "--pdeathsig", "KILL", "--", *command]
        status = subprocess.run(dying_with_us, env=variables, check=False).returncode
        if violations := emulator.violations():
            sys.exit("\n".join(f"error: {violation}" for violation in violations))
        if status != 0:
            sys.exit(status if status > 0 else 128 - status)
        return emulator.counts()


def per_step(machine: Machine, command: Sequence[str]) -> dict[str, float]:
    """The difference between two runs, which leaves the start and the end out."""
    few, many = 4, 12
    short, long = (
        run(machine, [str(steps) if word == "STEPS" else word for word in command])
        for steps in (few, many)
    )
    return {name: (long[name] - short[name]) / (many - few) for name in COUNTERS}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--card", choices=CARDS, action="append", help="A100 if left out")
    parser.add_argument("--count", type=int, default=1, help="how many there are of each")
    parser.add_argument("--scale-down", type=int, default=1, metavar="N", help="their memory")
    parser.add_argument(
        "--per-step",
        action="store_true",
        help="print what a step asks of a card; the command needs the word STEPS for their number",
    )
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    cards = [CARDS[name] for name in arguments.card or ["A100"] for _ in range(arguments.count)]
    if not 1 <= len(cards) <= 16 or arguments.scale_down < 1:
        parser.error("it takes from 1 to 16 cards, scaled down by 1 or more")
    if arguments.per_step and "STEPS" not in arguments.command:
        parser.error("--per-step needs the word STEPS in the command")
    if not LIBRARY.exists():
        print(f"error: {ABSENT}", file=sys.stderr)
        return SKIPPED
    machine = Machine([card.scaled_down(arguments.scale_down) for card in cards])
    if arguments.per_step:
        print(json.dumps(per_step(machine, arguments.command)))
    else:
        run(machine, arguments.command)
    return 0


if __name__ == "__main__":
    sys.exit(main())

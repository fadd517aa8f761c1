"""How fast, and in how little memory, the doctor reads a long log."""

import time
from pathlib import Path

from bench import processes
from bench.runner import BUILD, Bench

CHATTER = (
    "2024-05-02 10:11:{0:02}.123456: I tensorflow/core/common_runtime/executor.cc:1197] step {1}\n"
    "node-3:4711:4790 [1] NCCL INFO AllReduce: opCount {1:x} sendbuff 0x7f2a4c000000 count 65536\n"
    "{1}/90000 [=====>........] - ETA: 3:{0:02} - loss: 0.{1} - accuracy: 0.8312\n"
)
CAUSE = "node-3:4711:4790 [1] NCCL WARN Duplicate GPU detected : rank 1 and rank 0\n"


def write_log(file: Path, size: int) -> None:
    block = "".join(CHATTER.format(step % 60, step) for step in range(20_000))
    with file.open("w") as log:
        log.writelines([block] * -(-size // len(block)))
        log.write(CAUSE)


def long_logs(bench: Bench) -> None:
    log, peak = bench.scratch / "long.log", bench.scratch / "peak"
    write_log(log, 10**9)
    start = time.perf_counter()
    # A child of this process would count our memory too, from before its exec.
    command = ["time", "--quiet", "-f", "%M", "-o", peak, BUILD / "bin" / "abreast", "doctor", log]
    result = processes.run(command, text=True)
    if "duplicate-gpu" not in result.stdout:
        raise RuntimeError(f"the doctor missed the log's last line: {result}")
    bench.at_most("Doctor: seconds for a log of 1 GB", time.perf_counter() - start, 20)
    bench.at_most("Doctor: MB of memory for it", int(peak.read_text()) * 1024 / 1e6, 200)
    log.unlink()

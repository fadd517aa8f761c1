"""`abreast doctor` on logs and on tools' output."""

import json
import re
import socket
import sys

import pytest

from doctor import Diagnosis, consult, diagnose, wrapped
from jobs import MODEL, X, Y

TF = "2020-03-01 09:00:01.5: I tensorflow/core/common_runtime/gpu/gpu_device.cc:1555] "
NCCL = "node-1:71:90 [0] NCCL "


def tensorflow_start(gpus):
    card = "pciBusID: 0000:0{0}:00.0 name: GeForce GTX 1080 Ti computeCapability: 6.1\n"
    found = "".join(
        f"{TF}Found device {i} with properties: \n{card.format(i)}" for i in range(gpus)
    )
    return f"{found}{TF}Adding visible gpu devices: {', '.join(map(str, range(gpus)))}\nEpoch 1/9\n"


def watchdog(rank, count):
    return (
        f"[E ProcessGroupNCCL.cpp:563] [Rank {rank}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum=8, OpType=ALLREDUCE, NumelIn={count}, NumelOut={count}) ran for 9 ms\n"
    )


def nvidia_smi(loads, watts=200, processes=(), empty=()):
    text = "| NVIDIA-SMI 535.54   Driver Version: 535.54   CUDA Version: 12.2 |\n"
    for index, load in enumerate(loads):
        text += f"|   {index}  Tesla V100-PCIE      Off | 00000000:0{index}:00.0 Off |       0 |\n"
        used = 400 if index in empty else 15000
        text += f"| N/A  45C  P0  {watts}W / 250W |  {used}MiB / 16160MiB |  {load}%  Default |\n"
        text += "|                            |                      |      N/A |\n+------+\n"
    return text + "".join(
        f"|  {gpu}  N/A  N/A  {pid}  C  python  900MiB |\n" for gpu, pid in processes
    )


STEP = "100/100 [======] - 3s 30ms/step - loss: 0.52\n"
MIRRORED = "INFO:tensorflow:Using MirroredStrategy with devices\n"
CLUSTER = (
    f"{TF}Initialize GrpcChannelCache for job chief -> {{0 -> a:2222}}\n"
    f"{TF}Initialize GrpcChannelCache for job worker -> {{0 -> b:2222, 1 -> c:2222}}\n"
    f"{TF}Started server with target: grpc://localhost:2222\n"
)
PEERS = "".join(
    f"{TF}{i}:   {' '.join(row)} \n" for i, row in enumerate(["NYNN", "YNNN", "NNNY", "NNYN"])
)
TOPOLOGY = "\tGPU0\tGPU1\tGPU2\nGPU0\t X \tNV2\tSYS\nGPU1\tNV2\t X \tSYS\nGPU2\tSYS\tSYS\t X \n"
NODES = """NAME  STATUS    ROLES   AGE  VERSION
a     Ready     <none>  9d   v1.29.1
b     NotReady  <none>  9d   v1.29.1
"""

HOROVOD = "".join(
    f"[1,{rank}]<stderr>:{line}\n" for rank in range(3) for line in tensorflow_start(1).splitlines()
)
NCCL_START = f"{NCCL}INFO comm 0x1 rank 0 nranks 2 cudaDev 0 - Init COMPLETE\n"
CONNECTED = "[c10d] The client socket has connected to [rice-0]:23456 on [rice-1]:38244.\n"
INTERRUPTED = "Traceback (most recent call last):\nKeyboardInterrupt\n"

# Findings that take more than a signature: the code that must come first, a log, and some words.
CASES = [
    (
        "wrong-interface",
        f"{NCCL}INFO NET : Using interface lo:127.0.0.1<0>\n{NCCL}WARN Call to "
        "connect failed : Connection timed out",
        "interface lo",
    ),
    (
        "ranks-differ",
        watchdog(0, 64) + watchdog(1, 1),
        "rank 1 in (SeqNum=8, OpType=ALLREDUCE, NumelIn=1)",
    ),
    ("collective-timeout", watchdog(0, 64) + watchdog(1, 64), "agree"),
    ("stops-on-several-gpus", tensorflow_start(3) + MIRRORED, "on 3 GPUs"),
    ("stops-on-several-gpus", HOROVOD + INTERRUPTED, "on 3 GPUs"),
    ("stops-on-several-gpus", f"2/2 [00:01, 1.9it/s]\n{NCCL_START}0/9 [00:00<?, ?it/s]", "on 2"),
    ("stops-on-several-gpus", NCCL_START + "With one GPU I get `loss: 9.1`.", "on 2 GPUs"),
    ("stops-on-several-gpus", "# Using devices\n#  Rank 0 Pid 7\n#  Rank 1 Pid 7\n", "on 2 GPUs"),
    ("no-known-cause", NCCL_START + "{'loss': 2.3}\nI never use run_eagerly=True", "none of"),
    ("no-strategy", f"I took MirroredStrategy out.\n{tensorflow_start(2)}{STEP}", "claimed 2"),
    ("one-gpu-full", nvidia_smi([0, 0, 0], empty=[1, 2]), "GPU 0 is full"),
    ("stops-on-one-gpu", tensorflow_start(1), "cannot be the cause"),
    ("stops-in-cluster", CLUSTER, "waits for a peer"),
    ("stops-in-cluster", CONNECTED, "behind a sidecar"),
    ("stops-in-cluster", "Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/2", "waits"),
    ("stops-on-several-gpus", CONNECTED + NCCL_START, "on 2 GPUs"),
    ("stops-in-cluster", f"{NCCL}INFO 0[0] -> 1[0] [send] via NET/IB/0\n{NCCL_START}", "peer"),
    ("stops-at-first-step", "  0%|    | 0/1849 [00:00<?, ?it/s]", "no step"),
    ("stops-on-several-gpus", f"$ torchrun --nproc_per_node 8 a.py\n{NCCL}INFO Using", "on 8"),
    ("no-known-cause", "0/9 [00:00<?, ?it/s]\r1/9 [00:01<00:08, 1.0it/s]\n", "none of"),
    ("no-known-cause", CONNECTED + STEP, "none of"),
    ("no-known-cause", CONNECTED + "read a shard\n" * 1000, "none of"),
    ("no-strategy", tensorflow_start(4) + STEP, "claimed 4 GPUs"),
    ("all-on-gpu-0", nvidia_smi([90, 90], processes=[(0, 7), (0, 8), (1, 8)]), "GPU 0 too"),
    ("one-gpu-works", nvidia_smi([97, 0, 0]), "GPU 0 works while 1, 2 are idle, though all hold"),
    ("gpus-spinning", nvidia_smi([100, 100, 0], watts=60), "little power"),
    ("peer-islands", PEERS, "{0,1} {2,3}"),
    ("peer-islands", TOPOLOGY, "{0,1} {2}"),
    ("node-not-ready", NODES, "the node b"),
    (
        "tf-config-invalid",
        json.dumps({"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}),
        "index",
    ),
    ("unrecognised", "Dear all,\nthe cake is in the kitchen.\n", "nothing can be said"),
    ("no-known-cause", tensorflow_start(2) + MIRRORED + STEP, "does not prove"),
]


@pytest.mark.parametrize(("code", "log", "words"), CASES, ids=[case[0] for case in CASES])
def test_each_cause(code, log, words):
    first = diagnose(log).findings[0]
    assert (first["code"], words in first["message"]) == (code, True), first


def test_a_chief_that_trains_is_no_fault():
    found = diagnose(CLUSTER + STEP)
    assert (found["chief-trains"]["severity"], found.faults) == ("note", [])


@pytest.mark.parametrize(
    ("old", "new", "certain"),
    [("ALLREDUCE", "BROADCAST", True), ("ALLREDUCE", "RECV", False), ("Num=8", "Num=9", False)],
)
def test_ranks_may_rightly_wait_in_different_collectives(old, new, certain):
    log = watchdog(0, 64) + watchdog(1, 64).replace(old, new)
    assert diagnose(log)["ranks-differ"]["certain"] == certain


def test_it_says_what_hardware_and_cluster_there_are():
    config = {
        "cluster": {"chief": ["a:1"], "worker": ["b:1"]},
        "task": {"type": "chief", "index": 0},
    }
    said = diagnose(
        f"{tensorflow_start(2)}{CLUSTER}{nvidia_smi([90])}{NODES}TF_CONFIG={config}"
    ).said()
    for words in [
        "2 x GeForce GTX 1080 Ti",
        "1 chief and 2 worker",
        "1 x Tesla V100-PCIE of 16,160 MiB",
        "1 x NotReady, 1 x Ready",
        "TF_CONFIG of 2 replicas",
    ]:
        assert words in said


@pytest.mark.parametrize(
    "paste",
    [
        lambda text: wrapped(text, 80),
        lambda text: wrapped(text, 37),
        lambda text: text.replace("\n", " "),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
        lambda text: wrapped(re.sub("(?m)^", "[pod/rice-worker-0/tensorflow] ", text), 90),
        lambda text: re.sub(r"(\w+) ", "\x1b[1;32m\\1\x1b[0m ", text),
        lambda text: f"It hangs \N{CRYING FACE}\n```\n{text}```\nAny idea?",
    ],
)
def test_as_people_paste_it(paste):
    found = diagnose(paste(tensorflow_start(4) + PEERS + MIRRORED))
    assert found.faults == ["stops-on-several-gpus", "peer-islands"]
    assert "{0,1} {2,3}" in found["peer-islands"]["message"]


def test_ranks_are_read_together_and_repeats_are_folded(tmp_path):
    for rank in range(2):
        (tmp_path / f"{rank}.log").write_text(watchdog(rank, 1 + rank) + "NVRM: Xid\n" * 3)
    found = Diagnosis(*sorted(tmp_path.glob("*.log")))
    assert found.faults == ["gpu-fault", "ranks-differ"]
    assert (found["gpu-fault"]["count"], found["gpu-fault"]["line"]) == (6, 2)


@pytest.mark.parametrize("before", range(0, 24, 6))
def test_a_cause_where_two_pieces_meet(before):
    lines = 2**20 // 2 - before // 2
    assert (
        diagnose("x\n" * lines + "Duplicate GPU detected\n" + "y\n" * lines)["duplicate-gpu"][
            "line"
        ]
        == lines + 1
    )


def test_what_is_not_read_whole_is_said_to_be():
    assert "read-in-part" in diagnose(("9 MiB " + "x" * 2000 + "\n") * 10_000).codes()


def test_a_host_in_a_file_is_not_contacted():
    with socket.create_server(("127.0.0.1", 0)) as server:
        here = f"127.0.0.1:{server.getsockname()[1]}"
        config = {
            "cluster": {"chief": [here], "worker": ["127.0.0.1:1"]},
            "task": {"type": "worker", "index": 0},
        }
        assert "2 replicas" in diagnose(json.dumps(config)).said()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_bad_arguments(tmp_path):
    for arguments, words in [
        ([tmp_path / "absent"], "cannot open"),
        ([tmp_path], "cannot read"),
        (["--fix"], "FILE"),
        (["--no-links", __file__], "not files"),
    ]:
        result = consult(*arguments)
        assert (result.returncode, words in result.stderr.decode()) == (2, True), result.stderr


PROVOKED = """
import os, sys, torch, torch.distributed as dist
rank, trouble, place = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("gloo", init_method=place, rank=rank, world_size=2)
model = torch.nn.Linear(2, 2)
if trouble == "unused":
    model.spare = torch.nn.Parameter(torch.ones(1))
model = torch.nn.parallel.DistributedDataParallel(model)
for step in range(5):
    if trouble == "leaves" and rank == 1 and step == 3:
        os._exit(0)
    model(torch.ones(2)).sum().backward()
"""


@pytest.mark.parametrize(
    ("trouble", "code"),
    [("port", "port-in-use"), ("leaves", "peer-left"), ("unused", "unused-parameters")],
)
def test_logs_that_pytorch_really_writes(abreast, trouble, code):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place, ranks = f"file://{abreast.path()}", [0, 1]
        if trouble == "port":
            place, ranks = f"tcp://127.0.0.1:{taken.getsockname()[1]}", [0]
        jobs = [
            abreast.spawn(
                [sys.executable, "-c", PROVOKED, rank, trouble, place], {"GLOO_SOCKET_IFNAME": "lo"}
            )
            for rank in ranks
        ]
        for job in jobs:
            job.process.wait(120)
            job.reader.join()
    assert diagnose("".join(job.stderr for job in jobs)).faults[0] == code


def test_abreasts_own_log(faulty):
    faulty.arm("worker=1 route=shm at=exchange do=corrupt")
    run = faulty.train(MODEL, X, Y, workers=2)
    assert diagnose(run.stderr + run.stdout).faults == ["values-corrupted", "link-fallback"]

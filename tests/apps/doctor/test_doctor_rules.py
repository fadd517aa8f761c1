"""Each rule of `abreast doctor` on the wordings that its file gives, however they are pasted."""

import html
import itertools
import json
import re
import textwrap
from pathlib import Path

import pytest

from doctor import diagnose, read_rules, wrapped

RULES = read_rules()
SIGNED = [rule for rule in RULES if rule.signatures]


def code_of(rule):
    return rule.code


def test_each_rule_has_a_test():
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("*doctor*.py"))
    assert len({rule.code for rule in RULES}) == len(RULES) > 150
    assert [r.code for r in RULES if not r.signatures and f'"{r.code}"' not in tests] == []
    assert [r.code for r in SIGNED if not all(each.logs for each in r.signatures)] == []


@pytest.mark.parametrize("rule", SIGNED, ids=code_of)
def test_each_wording(rule):
    for signature in rule.signatures:
        for log in signature.logs:
            found = diagnose(log)
            assert found.faults[:1] == ([] if "note" in rule.traits else [rule.code]), log
            assert found[rule.code]["certain"] == signature.certain, log
    for log in rule.innocent_logs:
        assert rule.code not in diagnose(log).codes(), log


def labelled(label):
    """A log collector labels each line that it gets, after a terminal has wrapped them."""

    def paste(text):
        lines = wrapped(text, 41).splitlines()
        return "".join(f"{label.format(i)}{line}\n" for i, line in enumerate(lines))

    return paste


def boxed(text):
    side = "\N{BOX DRAWINGS LIGHT VERTICAL}"
    return "".join(f"{side} {line:40} {side}\n" for line in wrapped(text, 40).splitlines())


PASTES = {
    "wrapped": lambda text: wrapped(text, 23),
    "filled": lambda text: textwrap.fill(text, 50),
    "torchrun": labelled("[default3]:[rank11]: "),
    "kubectl": labelled("[pod/rice-worker-0/pytorch] 2024-05-02T10:11:12.{}Z "),
    "containerd": labelled("2024-05-02T10:11:12.{}+02:00 stderr F "),
    "timestamps": labelled("[2024-05-02 10:11:12,{:03}] "),
    "syslog": labelled("May  2 10:11:12 node-1 python[4711]: "),
    "mpirun": labelled("[1,3]<stderr>:"),
    "srun": labelled(" 3: "),
    "pdsh": labelled("10.0.0.2: "),
    "compose": labelled("trainer-1  | "),
    "ray": labelled("[36m(RayTrainWorker pid=4711, ip=10.0.0.2)[0m "),
    "markdown quote": labelled("> > "),
    "markdown escapes": lambda text: re.sub(r"([_\[\]<>()#])", r"\\\1", text),
    "markdown emphasis": lambda text: re.sub(r"(\w+) (\w+)", r"**\1** `\2`", text),
    "curly quotes": lambda text: text.replace("'", "\N{RIGHT SINGLE QUOTATION MARK}"),
    "html": html.escape,
    "json": lambda text: json.dumps({"log": labelled("[rank1]: ")(text)}).replace(">", "\\u003e"),
    "json twice": lambda text: json.dumps(json.dumps(wrapped(text, 60))),
    "spelled colours": lambda text: re.sub(r"(\w+) ", r"\\x1b[1;31m\1\\033[0m ", text),
    "rich": boxed,
}


@pytest.mark.parametrize("paste", PASTES.values(), ids=PASTES)
def test_each_wording_as_people_paste_it(paste):
    """To save processes, a log has one wording of every rule, unless others would cancel it."""
    wordings = [
        [(rule.code, log) for each in rule.signatures if not each.conditional for log in each.logs]
        for rule in SIGNED
    ]
    for batch in itertools.zip_longest(*wordings):
        codes, logs = zip(*filter(None, batch), strict=True)
        assert set(codes) - set(diagnose(paste("".join(logs))).codes()) == set()


def test_each_conditional_wording_through_all_pastes_at_once():
    for rule in SIGNED:
        for log in (log for each in rule.signatures if each.conditional for log in each.logs):
            pasted = json.dumps(PASTES["kubectl"](PASTES["markdown escapes"](f"\n{log}")))
            assert rule.code in diagnose(pasted).codes(), pasted


PEER = """\
[rank0]: Traceback (most recent call last):
[rank0]:   File "train.py", line 40, in <module>
[rank0]:     loss.backward()
[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:41000
"""
LAUNCHER = """\
W0502 10:11:12.000000 1167 api.py:897] Sending process 1169 closing signal SIGTERM
E0502 10:11:13.000000 1167 api.py:869] failed (exitcode: 1) local_rank: 1 (pid: 1168) of binary: py
Traceback (most recent call last):
  File "torch/distributed/launcher/api.py", line 264, in launch_agent
    raise ChildFailedError(
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
============================================================
train.py FAILED
"""


# PyTorch's lines rightly cancel TensorFlow's complaint about its own libraries.
CAUSES = [
    r
    for r in SIGNED
    if "error" in r.traits and "aftermath" not in r.traits and r.code != "gpus-not-loaded"
]


@pytest.mark.parametrize("rule", CAUSES, ids=code_of)
def test_what_the_other_ranks_print_hides_no_cause(rule):
    found = diagnose(PEER + rule.signatures[0].logs[0] + PEER + LAUNCHER)
    assert found.faults[0] == rule.code
    assert {"peer-left", "rank-failed"} <= set(found.codes("note"))


def traceback(error):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in main\n{error}\n'


OUT_OF_MEMORY = traceback("RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB")
PORT = traceback("RuntimeError: Address already in use")
TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(OpType=ALLREDUCE)\n"
STEP = "step 10: loss 2.31\n"
INFINIBAND = "NCCL WARN NET/IB : Got completion with error 12, opcode 0, len 0\n"
UNKNOWN = traceback("KeyError: 'label'")


@pytest.mark.parametrize(
    ("log", "faults"),
    [
        (OUT_OF_MEMORY + PORT, ["out-of-memory", "port-in-use"]),
        (PORT + OUT_OF_MEMORY, ["port-in-use", "out-of-memory"]),
        (TIMEOUT + OUT_OF_MEMORY, ["out-of-memory"]),
        (OUT_OF_MEMORY + UNKNOWN, ["out-of-memory"]),
        (UNKNOWN + LAUNCHER, ["exception-raised"]),
        (PEER + UNKNOWN + TIMEOUT + LAUNCHER, ["exception-raised"]),
        (TIMEOUT + UNKNOWN, ["collective-timeout"]),
        (PEER + LAUNCHER, ["peer-left", "rank-failed"]),
        (UNKNOWN + STEP, ["exception-raised"]),
        (UNKNOWN + STEP * 9, []),
        (STEP * 30_000 + UNKNOWN, ["exception-raised"]),
        (STEP * 2000 + UNKNOWN + STEP * 30_000, []),
        (STEP + INFINIBAND + STEP + PEER, ["infiniband-failed"]),
        ("Exception ignored in: <function Pool.__del__>\n" + UNKNOWN, []),
    ],
    ids=itertools.count(),
)
def test_the_first_cause_comes_first(log, faults):
    assert diagnose(log).faults == faults


@pytest.mark.parametrize(
    ("log", "quoted"),
    [
        (json.dumps(UNKNOWN + LAUNCHER), "KeyError: 'label'"),
        ("[rank1]: KeyError: 'label'", "KeyError: 'label'"),
        (traceback("AssertionError") + LAUNCHER, "AssertionError"),
        (traceback("KeyError: Caught KeyError in replica 0.") + UNKNOWN, "KeyError: 'label'"),
        ("InternalError: 2 root error(s) found.\n  (0) Internal: no", "(0) Internal: no"),
        ("terminate called\n  what():  bad_function_call", "what(): bad_function_call"),
        ("F tensorflow/core/tensor.cc:9] Check failed: IsAligned()", "Check failed: IsAligned()"),
    ],
)
def test_an_unknown_error_is_quoted_as_a_guess(log, quoted):
    finding = diagnose(log)["exception-raised"]
    assert (finding["message"].partition("rule for: ")[2], finding["certain"]) == (quoted, False)


def test_talk_of_an_error_is_not_certain_evidence():
    talk = "There is no CUDA out of memory in the logs.\n"
    assert not diagnose(talk)["out-of-memory"]["certain"]
    finding = diagnose(talk + OUT_OF_MEMORY)["out-of-memory"]
    assert (finding["certain"], finding["line"]) == (True, 4)


def test_code_that_a_notebook_lists_was_not_run():
    listing = """\
    955         if not is_nccl_available():
    956             raise RuntimeError("Distributed package doesn't have NCCL built in")
--> 957         pg = ProcessGroupNCCL(store, rank, size)
ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!
"""
    assert diagnose(listing).faults == ["gpu-needed"]


HEALTHY = """\
[WARNING] [runner.py:203:fetch_hostfile] Unable to find hostfile, will proceed with training
[W socket.cpp:436] [c10d] The server socket has failed to bind to [::]:29400 \
(errno: 98 - Address already in use).
[W socket.cpp:663] [c10d] The client socket has failed to connect to [localhost]:29500 \
(errno: 99 - Cannot assign requested address).
[I socket.cpp:725] [c10d] The client socket has connected to [node-1]:29500 on [node-2]:38244.
Detected kernel version 4.18.0, which is below the recommended minimum of 5.5.0
node-1:71:71 [0] NCCL INFO Bootstrap : Using eth0:10.0.0.1<0>
node-1:71:71 [0] NCCL INFO NET/Plugin : libnccl-net.so: cannot open shared object file
node-1:71:71 [0] misc/ibvwrap.cc:63 NCCL WARN Failed to open libibverbs.so[.1]
node-1:71:71 [0] misc/cudawrap.cc:36 NCCL WARN Cuda failure 3 'initialization error'
node-1:71:90 [0] NCCL INFO socketPollConnect: connect returned Connection refused, retrying (1/34)
node-1:71:90 [0] NCCL INFO comm 0x1 rank 0 nranks 2 cudaDev 0 - Init COMPLETE
[WARNING]  async_io requires the dev libaio .so object and headers but these were not found.
[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536, reducing to 32768
{'loss': 2.31, 'grad_norm': nan, 'learning_rate': 0.0, 'epoch': 0.01}
1 pytorch allocator cache flushes since last step. this happens when there is high memory pressure
{'loss': 1.02, 'grad_norm': 0.8, 'learning_rate': 1e-05, 'epoch': 1.0}
[INFO] [launch.py:347:main] Process 4711 exits successfully.
Warning: WARNING: destroy_process_group() was not called before program exit
"""


def test_a_healthy_log_that_is_full_of_warnings():
    found = diagnose(HEALTHY)
    assert (found.faults, found.codes()[0]) == ([], "no-known-cause")

"""The emulator itself: that it fails what a card would, and that its values are the CPU's."""

import json
import sys

import pytest

from bench.runner import free_port
from emulator import CARDS, MIB, Intruder
from harness import ROOT
from scripts import Scripts


def take_violations(machine):
    found = machine.violations()
    (machine.folder / "violations").unlink()
    return found


def test_a_tensor_on_the_wrong_card_fails_the_command_that_catches_the_error(emulated):
    program = """import torch
try: torch.ones(2, device="cuda:0") @ torch.ones(2, device="cuda:1")
except RuntimeError: print("caught")"""
    tool = [sys.executable, ROOT / "tools" / "emulator.py", "--count", 2, "--"]
    job = emulated.spawn([*tool, sys.executable, "-c", program])
    assert job.finish(1) == "caught\n"
    assert "error: wrong card: aten::dot has tensors on cuda:0 and cuda:1" in job.stderr


def test_a_worker_that_uses_another_card_fails(emulated):
    machine = emulated.emulate(2)
    Scripts(emulated).start(
        'abreast.start(devices="gpu:1"); torch.ones(1, device="cuda:1")'
    ).finish()
    assert take_violations(machine) == ["wrong card: the worker of card 1 has used card 0"]


RANK = """
    import torch.distributed as dist
    rank = int(sys.argv[1])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{sys.argv[2]}", rank=rank, world_size=2)
    x, groups = torch.ones(4).cuda(), [dist.group.WORLD, dist.new_group()]
    for group in groups:
        dist.all_reduce(x, group=group)
    assert x.tolist() == [4] * 4
    try:
        MISTAKE
    except dist.DistBackendError:
        os._exit(0)
    os._exit(1)
"""


@pytest.mark.parametrize(
    "mistake",
    [
        "dist.all_reduce(x, group=groups[rank])",
        "dist.all_reduce(x) if rank else dist.broadcast(x, 0)",
        "dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1 - rank)])",
    ],
    ids=["communicators", "calls", "both send first"],
)
def test_ranks_that_call_nccl_in_different_orders_fail(emulated, mistake):
    machine, port = emulated.emulate(2), free_port()
    script = RANK.replace("MISTAKE", mistake)
    for job in [Scripts(emulated).start(script, rank, port) for rank in (0, 1)]:
        job.finish()
    assert [line[:22] for line in take_violations(machine)] == ["different orders: card"] * 2


def test_it_is_as_strict_as_a_card(emulated):
    card = CARDS["T4"]
    emulated.emulate([card], intruders=[Intruder(0, card.memory_bytes - 500 * MIB)])
    script = """
    from pytest import raises
    x = torch.ones(1, 1, 3, 3, device="cuda")
    with raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    host = x.to("cpu", non_blocking=True)
    assert host.isnan().all()
    torch.cuda.synchronize()
    assert host.sum() == 9
    with raises(torch.OutOfMemoryError):
        torch.empty(2**26, device="cuda")
    with raises(RuntimeError, match="DEVICE_ALLOCATION_FAILED"):
        functional.conv2d(x, x)
    print(torch.cuda.get_device_name(), torch.cuda.get_device_capability())
    """
    assert Scripts(emulated).start(script).finish() == "Emulated Tesla T4 (7, 5)\n"


def test_operators_that_the_cpu_lacks_give_its_values(gpus):
    script = """
    import copy
    from torch.nn.utils import rnn

    def packed(layer, x):
        sequence = rnn.pack_padded_sequence(x, [5, 3, 2])
        return layer(sequence)[0].data

    first = lambda layer, x: layer(x)[0]
    cases = [
        (nn.LSTM(4, 6, 2, bidirectional=True), packed),
        (nn.GRU(4, 6, batch_first=True), first),
        (nn.RNN(4, 6, nonlinearity="relu"), first),
        (nn.LSTMCell(4, 6), lambda layer, x: sum(layer(x[1], layer(x[0])))),
        (nn.GRUCell(4, 6), lambda layer, x: layer(x[1], layer(x[0]))),
        (nn.RMSNorm(4), lambda layer, x: functional.logsigmoid(layer(x))),
        (nn.Sequential(nn.Conv1d(3, 2, 2, bias=False), nn.BatchNorm1d(2)), nn.Sequential.forward),
    ]
    torch.backends.cudnn.allow_tf32 = False
    for layer, call in cases:
        x, results = seeded(torch.randn, 5, 3, 4), []
        for device in ("cpu", "cuda"):
            own, given = copy.deepcopy(layer).to(device), x.clone().to(device).requires_grad_()
            y = call(own, given)
            y.sin().sum().backward()
            results.append([y.detach(), given.grad, *(weight.grad for weight in own.parameters())])
        for theirs, ours in zip(*results):
            assert_close(ours.cpu(), theirs, str(layer))

    # Without biases or a curve in the way, the output is the gradient times the input.
    layer = nn.RNN(4, 6, 2, "relu", bias=False, dropout=0.5).cuda()
    x = x.cuda().requires_grad_()
    (total := layer(x)[0].sum()).backward()
    assert_close((x * x.grad).sum().item(), total.item())
    assert layer(x)[0].sum() != total
    print(len(cases))
    """
    assert Scripts(gpus).start(script).finish() == "7\n"


def test_it_counts_what_a_step_asks_of_a_card(emulated):
    program = """import sys, torch
x = torch.ones(4, device="cuda")
for _ in range(int(sys.argv[1])): x.add_(1).mul_(2)[0].item()"""
    tool = [sys.executable, ROOT / "tools" / "emulator.py", "--per-step", "--"]
    counts = json.loads(emulated.spawn([*tool, sys.executable, "-c", program, "STEPS"]).finish())
    assert counts == {"launches": 2, "waits": 1, "copies": 1, "collectives": 0}

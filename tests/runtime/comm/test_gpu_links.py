"""NCCL's routes, and what follows when one fails, on emulated cards."""

import re

import pytest

from emulator import CARDS, MIB, Intruder, LinkFault
from harness import Abreast, assert_all_close
from jobs import BASE, MODEL, X, Y, kinds

TIMEOUT = 8  # in place of the link test's minute


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return Abreast(tmp_path_factory.mktemp("alone"), "cpu").train(MODEL, X, Y)


def routes(machine, cards=(0, 1)):
    return [each.route for each in machine.connections() if each.cards == cards]


def test_a_peer_to_peer_route_that_hangs_is_named_and_nvlink_is_kept(emulated, alone):
    fault = LinkFault("pcie", "hang", (1, 3))
    machine = emulated.emulate(4, nvlinks=[(0, 1), (2, 3)], link_faults=[fault])
    run = emulated.train(MODEL, X, Y, workers=4, timeout=TIMEOUT)
    (event,) = kinds(run, "link")
    assert re.match(
        r"NCCL failed: between gpu:1 on .* and gpu:3 on .* in the link test: nothing has arrived"
        r".* Using NCCL without peer-to-peer over PCIe instead.* iommu=pt",
        event["message"],
    )
    assert (routes(machine, (1, 3)), routes(machine)) == (["pcie", "shm"], ["nvlink"] * 2)
    assert run.report["transport"] == "nccl"
    assert_all_close(run.weights, alone.weights)


@pytest.mark.parametrize(
    ("setting", "ladder"),
    [({}, ["nvlink", "nvlink", "shm", "socket"]), ({"NCCL_P2P_DISABLE": "1"}, ["shm", "socket"])],
)
def test_gpus_go_down_the_ladder_within_the_users_settings(emulated, alone, setting, ladder):
    broken = {"nvlink": "corrupt", "shm": "crash", "socket": "fail"}
    faults = [LinkFault(*fault) for fault in broken.items()]
    machine = emulated.emulate(2, nvlinks=[(0, 1)], link_faults=faults)
    emulated.variables |= setting
    for _ in range(2):
        run = emulated.train(MODEL, X, Y, workers=2)
        assert (run.report["transport"], routes(machine)) == ("gloo", ladder)
    assert_all_close(run.weights, alone.weights)


def test_with_no_shared_memory_either_it_trains_over_nccls_sockets(emulated, alone):
    machine = emulated.emulate(
        2, link_faults=[LinkFault(route, "fail") for route in ("pcie", "shm")]
    )
    run = emulated.train(MODEL, X, Y, workers=2)
    assert (run.report["transport"], routes(machine)) == ("nccl", ["pcie", "shm", "shm", "socket"])
    assert {connection.interface for connection in machine.connections()} == {"=lo"}
    assert_all_close(run.weights, alone.weights)


def test_the_settings_in_nccls_file_stand(emulated):
    machine = emulated.emulate(2, link_faults=[LinkFault("pcie", "fail")])
    (file := emulated.path()).write_text("NCCL_SOCKET_IFNAME=ib0\nNCCL_P2P_LEVEL=SYS\n")
    emulated.variables["NCCL_CONF_FILE"] = str(file)
    assert emulated.train(MODEL, X, Y, workers=2).report["transport"] == "gloo"
    assert {(each.route, each.interface) for each in machine.connections()} == {("pcie", "ib0")}


@pytest.mark.parametrize("left", [100 * MIB, 350 * MIB, 450 * MIB], ids=["CUDA", "cuBLAS", "NCCL"])
def test_a_full_card_is_not_taken_for_a_broken_link(emulated, left):
    card = CARDS["T4"]
    emulated.emulate([card] * 2, intruders=[Intruder(1, card.memory_bytes - left)])
    errors = emulated.train(MODEL, X, Y, workers=2, status=3).stderr
    assert re.match(r"error: gpu:1 on .*(out of memory|ALLOC_FAILED).*\nhint: other prog", errors)
    machine = emulated.emulate([card] * 2)
    assert emulated.train(MODEL, X, Y, workers=2).report["events"] == []
    assert routes(machine) == ["pcie"]


def test_a_transfer_that_hangs_in_training_is_blamed_and_costs_a_restart(emulated):
    """It is one of validation's, whose time is not counted."""
    options = BASE | {"workers": 2, "checkpoint_every": "5steps"}
    unbroken = emulated.train(MODEL, X, Y, **options)
    emulated.emulate(2, link_faults=[LinkFault("pcie", "hang", after_calls=189, once=True)])
    run = emulated.train(MODEL, X, Y, timeout=TIMEOUT, **options)
    assert "in step 30: nothing has arrived" in kinds(run, "fault")[0]["message"]
    assert kinds(run, "restarted")[0]["step"] == 30
    assert_all_close(run.weights, unbroken.weights)

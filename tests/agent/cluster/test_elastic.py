"""Hosts that go and come, the chief among them."""

import re
import signal

import pytest

from harness import Abreast, Run, assert_all_close
from jobs import BASE, MODEL, SECOND, X, Y, assert_identical, kinds
from sites import STEADY, finish


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    abreast = Abreast(tmp_path_factory.mktemp("undisturbed"), "cpu")
    return abreast.train(MODEL, X, Y, workers=2, transport="gloo", **BASE)


def assert_went_on_from_the_held_step(run):
    assert kinds(run, "restarted", "resumed")[0]["step"] in {29, 30}


def test_a_host_that_is_killed_and_restarted_rejoins(site, undisturbed):
    chief, other = site.start_and_hold()
    other.signal_all(signal.SIGKILL)
    chief.await_line(r"^warning: host 1 \(beta\) was lost in step \d+: its connection closed")
    finish([site.start(1), chief])
    assert_went_on_from_the_held_step(site.run)
    assert_identical(site.run, undisturbed)


def test_a_link_that_is_cut_and_mended(site, undisturbed):
    chief, other = tasks = site.start_and_hold()
    site.network.plug(site.beta, is_in=False)
    chief.await_line(r"host 1 \(beta\) was lost .*nothing has come from it")
    other.await_line("the chief at .* is lost")
    other.await_line("^waiting up to .* for host 0")
    site.network.plug(site.beta, is_in=True)
    finish(tasks)
    assert "epoch" not in other.stderr, "it must not train on its own"
    assert_went_on_from_the_held_step(site.run)
    assert_identical(site.run, undisturbed)


@pytest.mark.parametrize("least", [None, 2])
def test_a_black_hole_leaves_the_chiefs_half_training_or_none(site, undisturbed, least):
    chief, other = site.start_and_hold(wait_for_hosts=4, min_hosts=least)
    site.beta.run("""nft add table inet hole
        nft add chain inet hole in '{ type filter hook input priority 0; }'
        nft add rule inet hole in iifname wire drop""")
    other.finish(4)
    assert re.search("^error: host 0 .* have no majority", other.stderr, re.M)
    chief.finish(4 if least else 0)
    assert re.search(r"host 1 \(beta\) was lost", chief.stderr)
    if least:
        assert "fewer than --min-hosts 2" in chief.stderr
    else:
        assert_all_close(site.run.weights, undisturbed.weights)


def test_a_rerun_finds_the_newest_state_on_any_host(site, undisturbed):
    chief, other = site.start_and_hold(wait_for_hosts=4)
    chief.signal_all(signal.SIGKILL)
    other.finish(4)
    assert not list(site.outs[0].glob("checkpoints/step-*"))
    finish([site.start(0), site.start(1)])
    assert_went_on_from_the_held_step(site.run)
    assert_identical(site.run, undisturbed)


def test_a_chief_that_comes_back_with_an_empty_folder_loses_nothing(site, undisturbed):
    chief, other = site.start_and_hold()
    chief.signal_all(signal.SIGKILL)
    chief.finish(-signal.SIGKILL)
    run = Run(site.abreast.path(), "", "")
    finish([site.start(0, out=run.out), other])
    assert_went_on_from_the_held_step(run)
    assert_identical(run, undisturbed)


@pytest.mark.parametrize("loss", ["killed", "cut off", "pre-empted"])
def test_the_majority_goes_on_under_another_chief(site, undisturbed, loss):
    chief, *others = site.start_and_hold(hosts=3, wait_for_hosts=3)
    if loss == "cut off":
        site.network.plug(site.alpha, is_in=False)
    else:
        chief.process.send_signal(signal.SIGKILL if loss == "killed" else signal.SIGTERM)
    chief.finish({"killed": -signal.SIGKILL, "cut off": 4, "pre-empted": 143}[loss])
    finish(others)
    assert [(out / "model.keras").exists() for out in site.outs] == [False, True, False]
    run = Run(site.outs[1], "", "")
    assert "host 1 is now the chief" in kinds(run, "chief")[0]["message"]
    assert kinds(run, "resumed")[0]["step"] >= 29
    assert [epoch["epoch"] for epoch in run.report["history"]] == [1, 2, 3, 4, 5, 6]
    assert_all_close(run.weights, undisturbed.weights)


def test_new_hosts_join_up_to_the_most(site):
    site.publish_chief()
    site.options |= {"hosts": 1, "max_hosts": 2, "shares": "even", "epochs": 10**8}
    chief = site.start(0)
    chief.await_line("^epoch")
    site.start(2).finish(2)
    newcomer = site.start(1)
    chief.await_line("^batch 32 = 16 on")
    chief.await_line("^epoch")
    chief.process.send_signal(signal.SIGINT)
    finish([chief, newcomer], 130)
    epochs = re.findall(r"^epoch (\d+)/\d+  \S+ s  loss", chief.stderr, re.M)
    assert list(map(int, epochs)) == list(range(1, len(epochs) + 1)), "none was done twice"


def test_a_frozen_worker_on_another_host_is_named(site, undisturbed):
    site.publish_chief()
    site.abreast.arm(f"worker=1 at=all_reduce after=70 do=stop once={site.abreast.path()}")
    finish([site.start(rank, **STEADY) for rank in range(2)])
    (fault,) = kinds(site.run, "fault")
    assert re.match(rf"{SECOND} on beta .* frozen", fault["message"])
    assert_identical(site.run, undisturbed)

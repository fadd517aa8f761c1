"""Jobs that span hosts, and hosts that cannot join."""

import json
import re

import pytest

from harness import Abreast, architecture, assert_all_close
from jobs import BASE, FIRST, MODEL, SECOND, X, Y, kinds
from sites import finish


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return Abreast(tmp_path_factory.mktemp("alone"), "cpu").train(MODEL, X, Y, **BASE)


def test_a_chief_that_starts_last_under_a_name_that_resolves_late(site, alone):
    """Three hosts of unequal speed, with validation and a short last batch, as a TFJob."""
    cluster = {"chief": ["alpha:2222"], "worker": ["beta:2222", "gamma:2222"]}
    # A place for every layer keeps all devices in the plan, and leaves the shares to measurement.
    site.options = BASE | {"host_rank": None, "place": f"*={FIRST}", "memory_limit": "1GiB"}

    def start(rank, kind, index):
        config = {
            "cluster": cluster,
            "task": {"type": kind, "index": index},
            "environment": "cloud",
        }
        return site.start(rank, variables={"TF_CONFIG": json.dumps(config)})

    workers = [start(1, "worker", 0), start(2, "worker", 1)]
    workers[0].await_line("^waiting for the chief at alpha:2222: the name alpha does not resolve")
    site.beta.learn(site.alpha.address, "alpha")
    chief = start(0, "chief", 0)
    chief.await_line(r"^waiting up to .* for worker 1 \(gamma:2222\)$")
    site.gamma.learn(site.alpha.address, "alpha")
    finish([chief, *workers])
    assert_all_close(site.run.weights, alone.weights)
    for ours, theirs in zip(site.run.report["history"], alone.report["history"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
    assert [device["host"] for device in site.run.report["devices"]] == ["alpha", "beta", "gamma"]
    assert sum(device["samples"] for device in site.run.report["devices"]) == 6 * 300
    assert "between_hosts" in json.loads((site.outs[0] / "profile.json").read_text())["links"]
    assert [out.exists() for out in site.outs] == [True, False, False]


def test_hosts_of_different_sizes_and_kinds_over_ipv6_with_one_out(site, alone):
    site.abreast.emulate(2)
    site.options |= BASE | {"coordinator": f"[{site.alpha.address6}]:2222", "out": site.outs[0]}
    for devices, transport in [(SECOND, "shm+gloo"), ("gpu:0,gpu:1", "gloo")]:
        site.options |= {"shares": "even", "overwrite": True}
        finish([site.start(0, devices=f"{FIRST},{SECOND}"), site.start(1, devices=devices)])
        assert site.run.report["transport"] == transport
        assert all(device["samples"] > 0 for device in site.run.report["devices"])
        assert_all_close(site.run.weights, alone.weights)


def test_a_hybrid_spans_hosts_and_a_chief_outside_it_gets_the_results(site):
    expected = site.abreast.train(MODEL, X, Y, micro_batches=2, **BASE)
    plan = json.loads((expected.out / "plan.json").read_text())
    nodes = plan["stages"][0]["nodes"]
    plan["devices"] = ["alpha/cpu:0", "beta/cpu:0", "beta/cpu:1", "gamma/cpu:0", "gamma/cpu:1"]
    plan["stages"] = [
        {
            "nodes": part,
            "recompute": False,
            "replicas": [{"device": d, "share": 8} for d in devices],
        }
        for part, devices in [(nodes[:1], [1, 4]), (nodes[1:], [2, 3])]
    ]
    site.publish_chief()
    site.options |= BASE | {"hosts": 3, "plan": site.abreast.as_argument(plan)}
    for steps in (25, None):  # the checkpoint must come to the chief, and go back
        both = {"devices": f"{FIRST},{SECOND}", "steps": steps}
        finish([site.start(0, steps=steps), site.start(1, **both), site.start(2, **both)])
    assert kinds(site.run, "resumed")[0]["step"] == 25
    assert_all_close(site.run.weights, expected.weights)


def test_a_host_that_never_comes_is_named(site, alone):
    site.publish_chief()
    site.options |= BASE | {"hosts": 3, "shares": "even"}
    tasks = [site.start(1), site.start(0, wait_for_hosts=3)]
    finish(tasks, 4)
    assert all("error: host 2 did not come within 3" in task.stderr for task in tasks)
    finish([site.start(1, min_hosts=2), site.start(0, wait_for_hosts=3, min_hosts=2)])
    assert "host 2" in kinds(site.run, "dropped")[0]["message"]
    assert_all_close(site.run.weights, alone.weights)


def test_different_data_on_one_host_is_named(site):
    site.publish_chief()
    x = X.copy()
    x[399, 3, 2] = 0
    tasks = [site.start(0), site.start(1, x=x)]
    finish(tasks, 2)
    assert re.search(
        r"^error: host 1 \(beta, at 10.77.0.2\) .*--x is float32", tasks[0].stderr, re.M
    )
    assert not site.outs[0].exists()


def test_a_firewall_between_the_workers_is_named(site):
    site.publish_chief()
    for host in (site.alpha, site.beta):
        host.run("""nft add table inet wall
            nft add chain inet wall in '{ type filter hook input priority 0; }'
            nft add rule inet wall in tcp dport 2222 accept
            nft add rule inet wall in tcp sport 2222 accept
            nft add rule inet wall in meta l4proto tcp drop""")
    tasks = [site.start(rank, timeout=3) for rank in range(2)]
    finish(tasks, 4)
    for task in tasks:
        assert re.search(r"^error: Gloo failed.* alpha/cpu:\d+ is in connect", task.stderr, re.M)
        assert "on any TCP port" in task.stderr


def test_the_doctor_times_the_links_between_hosts(site):
    site.publish_chief()
    command = [
        site.abreast.program,
        "doctor",
        "--json",
        "--coordinator",
        "alpha:2222",
        "--hosts",
        2,
    ]
    tasks = [
        site.abreast.spawn(
            [*site.hosts[rank].prefix, *command, "--host-rank", rank, "--devices", device]
        )
        for rank, device in enumerate([FIRST, SECOND])
    ]
    chief, other = (json.loads(task.finish()) for task in tasks)
    assert {tuple(link["devices"]) for link in chief["links"]} == {
        (f"alpha/{FIRST}", f"beta/{SECOND}")
    }
    assert {link["operation"] for link in chief["links"]} == {"exchange", "all_reduce"}
    assert "own-name-is-loopback" in [finding["code"] for finding in other["findings"]]


def test_a_run_that_a_link_holds_back_gets_that_verdict(site):
    site.publish_chief()
    site.network.limit_rate(40_000_000)
    wide = architecture(
        (4, 3), ("Flatten", {}), *[("Dense", {"units": units}) for units in (256, 256, 1)]
    )
    finish([site.start(rank, model=wide, shares="even") for rank in range(2)])
    verdict = site.run.report["verdict"]
    assert (verdict["bottleneck"], verdict["speed_up"] < 1) == ("link", True)

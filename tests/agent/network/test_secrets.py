"""Who may join a job, and what others can learn of it."""

import re
import shlex
import signal
import sys

import pytest

from jobs import BASE, MODEL, X, Y
from sites import finish

# It stands between a host and its chief, and keeps all that passes.
RELAY = """
import select, socket, sys
near = socket.create_server(("10.77.0.3", 2222)).accept()[0]
far = socket.create_connection(("10.77.0.1", 2222))
with open(sys.argv[1], "wb") as seen:
    while chunk := (source := select.select([near, far], [], [])[0][0]).recv(1 << 16):
        seen.write(chunk)
        (far if source is near else near).sendall(chunk)
"""


@pytest.fixture
def bare(site):
    del site.abreast.variables["ABREAST_TOKEN"]
    site.publish_chief()
    site.options |= BASE | {"shares": "even"}
    return site


def test_the_chief_makes_a_secret_and_prints_the_command(bare):
    chief = bare.start(0, out=bare.abreast.folder / "it's $HOME")
    chief.await_line("^waiting up to")
    without = bare.start(1)
    without.finish(2)
    assert "a job that spans hosts needs a secret" in without.stderr
    (command,) = re.findall("^  (ABREAST_TOKEN=.*)", chief.stderr, re.M)
    assert shlex.split(command).count(str(bare.abreast.folder / "it's $HOME")) == 1
    finish([bare.abreast.spawn([*bare.beta.prefix, "sh", "-c", command]), chief])
    assert (bare.abreast.folder / "state" / "abreast" / "token").stat().st_mode & 0o777 == 0o600


def test_an_operators_job_does_not_start_without_a_secret(bare):
    bare.options = {"host_rank": None}
    pod = {"PET_NNODES": "2", "PET_NODE_RANK": "0", "PET_MASTER_ADDR": "alpha"}
    job = bare.start(0, variables=pod | {"PET_MASTER_PORT": "2222"})
    job.finish(2)
    assert "ABREAST_TOKEN_FILE" in job.stderr


def test_a_secret_in_a_file_is_the_same_as_in_a_variable(bare):
    (path := bare.abreast.path()).write_text("sesame\r\n", "utf-8-sig")
    ways = [{"ABREAST_TOKEN": "sesame"}, {"ABREAST_TOKEN_FILE": str(path)}]
    finish([bare.start(rank, variables=way) for rank, way in enumerate(ways)])
    assert bare.run.report["status"] == "finished"


def test_a_host_with_the_wrong_secret_learns_nothing_and_changes_nothing(site):
    site.publish_chief()
    site.options |= {"hosts": 1, "max_hosts": 2, "epochs": 10**8}
    chief = site.start(0)
    chief.await_line("^epoch")
    workers, seen = chief.workers(), site.abreast.path()
    relay = site.abreast.spawn([*site.gamma.prefix, sys.executable, "-c", RELAY, seen])
    stranger = site.start(
        1, coordinator=f"{site.gamma.address}:2222", variables={"ABREAST_TOKEN": "a guess"}
    )
    stranger.finish(2)
    chief.await_line("was turned away: its secret is not this job's")
    chief.await_line("^epoch")
    assert chief.workers() == workers
    assert "restart" not in chief.stderr
    assert relay.process.wait(10) in {0, 1}
    # The exchange ends with the client's first message and an alert.
    assert 0 < len(seen.read_bytes()) < 1000
    assert not re.search(b"alpha|beta|rank|known to all", seen.read_bytes())
    chief.signal_all(signal.SIGINT)
    chief.finish(130)


def test_no_job_on_one_host_listens_beyond_loopback(site):
    site.abreast.emulate(2)
    pair = {"coordinator": "localhost:2222", "hosts": 2, "transport": "gloo", "shares": "even"}
    jobs = [{"workers": 2, "transport": "gloo"}, {"workers": 2, "devices": "gpu:0,gpu:1"}]
    jobs += [pair | {"host_rank": rank} for rank in (1, 0)]
    for options in jobs:
        given = {"x": X, "y": Y, "epochs": 10**8, "out": site.abreast.path()} | options
        job = site.abreast.spawn(
            [*site.alpha.prefix, *site.abreast.command("train", MODEL, **given)]
        )
        if options.get("host_rank") != 1:
            job.await_line("^epoch")
    listed = site.abreast.spawn([*site.alpha.prefix, "ss", "-Hlntu"]).finish()
    addresses = {line.split()[4].rpartition(":")[0] for line in listed.splitlines()}
    assert addresses
    assert addresses <= {"127.0.0.1", "[::1]"}

"""The short form of the benchmarks' soak."""

import os

import pytest

import emulator
from bench.network import can_make_hosts
from bench.soak import count, soak_apart
from harness import CORES

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
has_emulator = emulator.LIBRARY.exists() or bool(os.environ.get("CI"))
ON_CARDS = [pytest.mark.emulated, pytest.mark.skipif(not has_emulator, reason=emulator.ABSENT)]
ON_HOSTS = pytest.mark.skipif(not can_make_hosts(), reason="needs the right to make namespaces")


@pytest.mark.parametrize(
    ("place", "kind"),
    [
        ("cpu", "replicas"),
        ("cpu", "shards"),
        ("cpu", "pipeline"),
        pytest.param("emulated", "replicas", marks=ON_CARDS),
        pytest.param("hosts", "shards", marks=ON_HOSTS),
    ],
)
def test_seeded_faults_change_no_bit(place, kind):
    result = soak_apart(place, kind, faults=5, seed=1)
    assert count(result["faults"]) >= 5
    assert result["differing"] == []
    if kind == "replicas":
        assert set(result["repeated_steps"]) == {0}

"""`abreast doctor` on made-up hosts, and on this one's links."""

import struct

import pytest

from doctor import Diagnosis
from emulator import CARDS as MODELS
from emulator import GIB, Intruder, LinkFault
from harness import CORES

BRIDGE = "sys/devices/pci0000:00/0000:00:01.0"
CARDS = [f"{BRIDGE}/0000:0{number}:00.0" for number in (1, 2)]


def acs(control):
    return bytes(256) + struct.pack("<IHH", 0x1000D, 0x1F, control)


SOUND = {
    "proc/cpuinfo": "flags : fpu avx2",
    "proc/meminfo": "MemAvailable: 8000000 kB",
    "proc/mounts": "tmpfs /dev/shm tmpfs rw,size=8388608k 0 0",
    "proc/self/cgroup": "0::/job",
    "proc/self/limits": "Max locked memory  65536  65536  bytes",
    "proc/sys/kernel/hostname": "alpha",
    "etc/hosts": "127.0.0.1 localhost\n10.0.0.5\talpha",
    "sys/class/net/eth0/mtu": "1500",
    "sys/class/net/lo/mtu": "65536",
    f"{BRIDGE}/vendor": "0x8086",
    f"{BRIDGE}/config": acs(0),
} | {
    f"{card}/{name}": value
    for card in CARDS
    for name, value in [
        ("vendor", "0x10de"),
        ("class", "0x030000"),
        ("numa_node", "1"),
        ("current_link_width", "16"),
        ("max_link_width", "16"),
        ("iommu_group/type", "identity"),
    ]
}


def examine(emulated, files=None, variables=None, nvml_fault=""):
    emulated.emulate([MODELS["T4"]] * 2, intruders=[Intruder(1, 3 * GIB)], nvml_fault=nvml_fault)
    root = emulated.path()
    for name, content in (SOUND | (files or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (bus := root / "sys/bus/pci/devices").mkdir(parents=True)
    for card in CARDS:
        (bus / (root / card).name).symlink_to(root / card)
    variables = emulated.variables | (variables or {})
    return Diagnosis("--root", root, "--no-links", "--timeout", 2, variables=variables)


def test_a_sound_host(emulated):
    found = examine(emulated)
    assert found.faults == ["gpu-in-use"]
    assert "gpu:1 has other users, which hold 3" in found["gpu-in-use"]["message"]
    for words in [
        "driver is 580.65",
        "Tesla T4 of 15 GiB, with compute capability 7.5",
        "NUMA node 1",
        "behind 0000:00:01.0",
        "alpha resolves to 10.0.0.5",
        "no launcher",
    ]:
        assert words in found.said()


CASES = [
    ("iommu-translates", {f"{CARDS[0]}/iommu_group/type": "DMA-FQ"}, {}),
    ("acs-on", {f"{BRIDGE}/config": acs(0b11101)}, {}),
    ("pcie-narrow", {f"{CARDS[1]}/current_link_width": "1"}, {}),
    ("shared-memory-small", {"proc/mounts": "shm /dev/shm tmpfs rw,size=65536k,inode64 0 0"}, {}),
    ("locked-memory-limit", {"sys/class/infiniband/mlx5_0/node_type": "1"}, {}),
    ("own-name-is-loopback", {"etc/hosts": "127.0.1.1 alpha"}, {}),
    pytest.param(
        "cpu-quota",
        {"sys/fs/cgroup/job/cpu.max": "100000 100000"},
        {},
        marks=pytest.mark.skipif(len(CORES) < 2, reason="needs two cores"),
    ),
    ("driver-stuck", {}, {}),
    ("no-driver", {}, {}),
    ("gpus-hidden", {}, {"CUDA_VISIBLE_DEVICES": "1,7,0"}),
    ("interface-absent", {}, {"NCCL_SOCKET_IFNAME": "ib0"}),
    ("interface-absent", {"etc/nccl.conf": "NCCL_SOCKET_IFNAME=ib0"}, {}),
    ("interface-lets-loopback-in", {}, {"NCCL_SOCKET_IFNAME": "^docker0"}),
    ("launcher-invalid", {}, {"TF_CONFIG": "{"}),
]


@pytest.mark.parametrize(("code", "files", "variables"), CASES)
def test_each_check(emulated, code, files, variables):
    nvml_fault = {"driver-stuck": "stuck", "no-driver": "mismatch"}.get(code, "")
    found = examine(emulated, files, variables, nvml_fault)
    assert set(found.codes()) - {"shows", "unknown", "gpu-in-use"} == {code}


def test_what_cannot_be_read_is_unknown(emulated, tmp_path):
    said = examine(emulated, {f"{BRIDGE}/config": bytes(64)}).said("unknown")
    assert "whether ACS is on" in said
    (bare := tmp_path / "bare").mkdir()
    said = Diagnosis("--root", bare, "--no-links").said("unknown")
    for words in [
        "PCIe",
        "memory is free",
        "/dev/shm",
        "locked memory",
        "interfaces",
        "resolves to",
        "their links",
    ]:
        assert words in said


def sweep(abreast, workers, *arguments):
    devices = abreast.devices(workers)["devices"]
    return Diagnosis(
        "--devices", devices, *arguments, variables=abreast.variables, program=abreast.program
    )


def test_each_pair_and_transport_is_timed(abreast):
    found = sweep(abreast, 3)
    assert found.codes("error") == []
    smallest = [
        (link["transport"], link["operation"]) for link in found.links if link["bytes"] == 8
    ]
    assert smallest == [
        (way, what)
        for way in ("shared memory", "Gloo")
        for what in ["exchange"] * 3 + ["all_reduce"]
    ]
    assert len({link["bytes"] for link in found.links}) >= 3
    for link in found.links:
        assert link["algorithm_bytes_per_second"] == pytest.approx(link["bytes"] / link["seconds"])
        factor = 4 / 3 if link["operation"] == "all_reduce" else 1
        assert link["bus_bytes_per_second"] == pytest.approx(
            factor * link["algorithm_bytes_per_second"]
        )


@pytest.mark.parametrize(
    ("action", "words"), [("hang", "nothing has arrived"), ("corrupt", "corrupted")]
)
def test_a_broken_transport_is_named_and_the_next_is_tried(faulty, action, words):
    # After the two messages of the quick test, and the 13 of the sweep's first size.
    faulty.arm(f"worker=1 route=shm at=exchange after=15 do={action}")
    found = sweep(faulty, 2, "--timeout", 3)
    assert words in found["link-broken"]["message"]
    assert "Gloo carried every value intact" in found.said()


def test_a_slow_pair_stands_out(faulty):
    # Worker 2 has no partner in the first round, so this is its first size with worker 0.
    faulty.arm("worker=2 at=exchange after=6 times=10 do=sleep:0.1")
    assert "the link between" in sweep(faulty, 3, "--transport", "shm")["link-slow"]["message"]


def test_each_route_between_cards_is_tried(gpus):
    found = sweep(gpus, 2)
    assert "link-broken" not in found.codes()
    routes = list(dict.fromkeys(link["transport"] for link in found.links))
    assert (routes[-1], len(routes)) == ("Gloo", 5 if gpus.cards > 1 else 1)


def test_a_pair_of_cards_that_hangs_is_named(emulated):
    emulated.emulate(3, link_faults=[LinkFault("pcie", "hang", (0, 2), after_calls=20)])
    emulated.variables |= {"NCCL_P2P_DISABLE": "0", "NCCL_SHM_DISABLE": "0"}
    found = sweep(emulated, 3, "--timeout", 8)
    assert "between gpu:0 on" in found["link-broken"]["message"]
    assert "and gpu:2 on" in found["link-broken"]["message"]
    assert "Gloo carried every value intact" in found.said()


def test_cards_that_cannot_be_used_are_left_out(emulated):
    cards = [MODELS[name] for name in ("T4", "T4", "GTX1060", "T4")]
    emulated.emulate(cards, intruders=[Intruder(1, 15 * GIB)])
    found = sweep(emulated, 4, "--transport", "gloo")
    said = found.said("gpu-unusable")
    assert "gpu:2 (Emulated GeForce GTX 1060, compute capability 6.1) cannot be used" in said
    assert "gpu:1 on" in said
    assert "out of memory" in said
    assert {tuple(link["devices"]) for link in found.links} == {("gpu:0", "gpu:3")}

"""`abreast doctor` on made-up hosts, and on this one's links."""

import struct

import pytest

from doctor import Diagnosis
from harness import BUILD, CORES, Abreast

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


def examine(root, files=None, variables=None):
    for name, content in (SOUND | (files or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    (bus := root / "sys/bus/pci/devices").mkdir(parents=True)
    for card in CARDS:
        (bus / (root / card).name).symlink_to(root / card)
    driver = {"LD_LIBRARY_PATH": str(BUILD / "tests" / "nvml"), "CUDA_VISIBLE_DEVICES": "0,1"}
    return Diagnosis(
        "--root", root, "--no-links", "--timeout", 2, variables=driver | (variables or {})
    )


def test_a_sound_host(tmp_path):
    found = examine(tmp_path)
    assert found.faults == ["gpu-in-use"]
    assert "gpu:1 has other users, which hold 3" in found["gpu-in-use"]["message"]
    for words in [
        "driver is 580.65",
        "Tesla T4 of unknown memory",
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
    ("driver-stuck", {}, {"TEST_NVML": "stuck"}),
    ("no-driver", {}, {"TEST_NVML": "mismatch"}),
    ("gpus-hidden", {}, {"CUDA_VISIBLE_DEVICES": "1,7,0"}),
    ("interface-absent", {}, {"NCCL_SOCKET_IFNAME": "ib0"}),
    ("interface-lets-loopback-in", {}, {"NCCL_SOCKET_IFNAME": "^docker0"}),
    ("launcher-invalid", {}, {"TF_CONFIG": "{"}),
]


@pytest.mark.parametrize(("code", "files", "variables"), CASES)
def test_each_check(tmp_path, code, files, variables):
    found = examine(tmp_path, files, variables)
    assert set(found.codes()) - {"shows", "unknown", "gpu-in-use"} == {code}


def test_what_cannot_be_read_is_unknown(tmp_path):
    said = examine(tmp_path / "user", {f"{BRIDGE}/config": bytes(64)}).said("unknown")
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


def test_a_device_that_cannot_be_used_is_left_out(tmp_path):
    stand_in = Abreast(tmp_path, "stand-in")
    stand_in.variables["TEST_UNUSABLE_GPU"] = "2"
    found = sweep(stand_in, 3, "--transport", "gloo")
    assert "gpu:2 (a stand-in) cannot be used" in found["gpu-unusable"]["message"]
    assert {len(link["devices"]) for link in found.links} == {2}

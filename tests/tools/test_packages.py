"""The C++ package and the wheel, installed outside the checkout; and the examples."""

import json
import os
import re
import sys
import sysconfig
from importlib.metadata import version

import numpy as np
import pytest

from bench import processes
from harness import BUILD, CORES, ROOT, architecture, random
from modules import on

TWO_CORES = pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
# PyTorch's libraries, and those of the system that PyTorch itself needs.
EVERYWHERE = r"lib(torch|c10|gomp)|lib(c|m|z|dl|resolv|pthread|gcc_s|stdc\+\+)\.so|ld-linux"
DEVICES = ",".join(on(2)["devices"])


def run(*words, cwd=None, status=0):
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = processes.run(
        words,
        cwd=cwd,
        env=variables,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def assert_has_recipes(prefix):
    assert "--vocabulary" in run(prefix / "bin" / "abreast-speech", "train", "--help")
    assert "--anchors" in run(prefix / "bin" / "abreast-detect", "train", "--help")


def test_the_cpp_package(tmp_path):
    example = ROOT / "examples" / "cpp"
    assert len((example / "spirals.cpp").read_text().splitlines()) < 40
    run("cmake", "--install", BUILD, "--prefix", tmp_path / "prefix")
    run(
        "cmake",
        "-S",
        example,
        "-B",
        tmp_path / "build",
        f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}",
    )
    run("cmake", "--build", tmp_path / "build")
    printed = run(tmp_path / "build" / "spirals", "--out", "run", "--shares", "even", cwd=tmp_path)
    assert printed.count("the trained bias") == 1
    report = json.loads((tmp_path / "run" / "report.json").read_text())
    assert report["history"][-1]["accuracy"] > 0.9
    assert all(device["samples"] > 0 for device in report["devices"])
    assert "--memory-limit" in run(tmp_path / "build" / "spirals", "--help")
    assert_has_recipes(tmp_path / "prefix")


@TWO_CORES
def test_a_cpp_program_matches_plain_libtorch():
    def own_program(way, head, *options, status=0):
        return run(
            BUILD / "tests" / "own-program",
            way,
            head,
            "--devices",
            DEVICES,
            *options,
            status=status,
        )

    in_order = ["--batch-size", 8, "--no-shuffle"]
    assert own_program("fit", "any", "--shares", "even", *in_order).count("the same") == 1
    second = on(2)["devices"][1]
    assert f"the head on '{second}'" in own_program("loop", second, "--micro-batches", 1)
    assert own_program("throw", "any", *in_order, status=6).count("on purpose") == 1
    assert "--epochs has no effect" in own_program("loop", "any", "--epochs", 2, status=2)


def assert_needs_only_torch(site):
    (info,) = site.glob("abreast-*+torch*.dist-info")
    assert f"Requires-Dist: torch=={version('torch').partition('+')[0]}\n" in (
        (info / "METADATA").read_text()
    )
    assert re.search(r"Tag: cp3\d+-cp3\d+-manylinux_2_\d+", (info / "WHEEL").read_text())
    assert "HDF" in "".join(x.read_text() for x in info.glob("licenses/bundled/libhdf5*"))
    files = [*site.glob("abreast/*.so"), *site.glob("abreast/bin/*"), *site.glob("abreast.libs/*")]
    dynamic = run("readelf", "--dynamic", *files)
    needed = set(re.findall(r"Shared library: \[(.*)\]", dynamic)) - {file.name for file in files}
    assert [name for name in needed if not re.match(EVERYWHERE, name)] == []
    paths = ":".join(re.findall(r"Library r(?:un)?path: \[(.*)\]", dynamic))
    assert [path for path in paths.split(":") if not path.startswith("$ORIGIN")] == []


def test_the_wheel(tmp_path):
    """With ABREAST_SLOW it is compiled afresh, as `pip install` would."""
    prebuilt = (
        []
        if os.environ.get("ABREAST_SLOW")
        else ["--no-build-isolation", f"--config-settings=cmake.define.ABREAST_PREBUILT={BUILD}"]
    )
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, *prebuilt, ROOT)
    (linked,) = tmp_path.glob("*.whl")
    run(sys.executable, ROOT / "tools" / "wheel_bundle.py", linked, tmp_path)
    linked.unlink()
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    python = venv / "bin" / "python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-index",
        *tmp_path.glob("*.whl"),
    )
    (site,) = venv.glob("lib/*/site-packages")
    # PyTorch and the rest, but not the link to the checkout's own package.
    others = [path for path in sys.path if path.endswith("-packages")] or [
        sysconfig.get_path("purelib")
    ]
    (site / "others.pth").write_text("\n".join(others))
    assert_needs_only_torch(site)
    assert {"py.typed", "_engine.pyi"} <= {file.name for file in (site / "abreast").iterdir()}

    np.save(tmp_path / "x.npy", random(64, 3))
    (tmp_path / "model.json").write_text(json.dumps(architecture((3,), ("Dense", {"units": 3}))))
    job = ["model.json", "--x", "x.npy", "--y", "x.npy", "--out", "run", "--devices", DEVICES]
    assert "2 steps" in run(venv / "bin" / "abreast", "train", *job, cwd=tmp_path)
    assert_has_recipes(venv)
    script = f"""import abreast, torch
report = abreast.fit(torch.nn.Linear(3, 3), "x.npy", "x.npy", loss="mse", **{on(2)})
print(abreast.__file__, [device["samples"] for device in report["devices"]])"""
    assert f"{site}/abreast/__init__.py [32, 32]" in run(python, "-c", script, cwd=tmp_path)

    (site / "abreast" / "built-for.txt").write_text("2.10.0+cpu\n")
    assert "was built for PyTorch 2.10.0+cpu, and this Python has" in run(
        python, "-c", "import abreast", cwd=tmp_path, status=1
    )


def test_the_dockerfile_copies_all_that_the_build_needs(tmp_path):
    for line in (ROOT / "deploy" / "Dockerfile").read_text().splitlines():
        if line.startswith("COPY "):
            *sources, target = line.split()[1:]
            run("cp", "-r", *sources, tmp_path / target, cwd=ROOT)
    python = f"-DPython3_EXECUTABLE={sys.executable}"
    assert "Build files have been written" in run("cmake", "--preset=release", python, cwd=tmp_path)


def test_the_cluster_example(scripts):
    for name, mean in [("other", 0), ("rice", 2)]:
        np.save(scripts.folder / f"{name}.npy", random(6000, 14, seed=mean) + mean)
    printed = scripts.start_file(
        ROOT / "examples" / "cluster.py", "other.npy,rice.npy", "run"
    ).finish()
    assert float(printed.removeprefix("validation accuracy:")) > 0.9
    assert (scripts.folder / "run" / "model.keras").exists()


@TWO_CORES
def test_the_placement_example(scripts):
    devices = [*on(2)["devices"], f"cpu:{CORES[0]}-{CORES[1]}"]
    printed = scripts.start_file(ROOT / "examples" / "placement.py", *devices).finish()
    places = list(zip(["dense", "dense_1", "dense_2"], devices, strict=True))
    assert printed.splitlines() == [
        f"{layer} is to run on {device}" for layer, device in places
    ] + [f"{device} ran {layer}" for layer, device in places]


@TWO_CORES
def test_the_memory_example(scripts):
    prefix = [BUILD / "bin" / "abreast", "run", "--devices", DEVICES, "--out", "run", "--"]
    printed = scripts.start_file(ROOT / "examples" / "memory.py", prefix=prefix).finish()
    assert printed.count("ends with a loss") == 2
    report = json.loads((scripts.folder / "run" / "report.json").read_text())
    assert report["history"][1]["loss"] < report["history"][0]["loss"]
    for device in report["devices"]:
        assert 0 < device["weight_bytes"] < 24 * 2**20
        assert device["peak_memory_bytes"] <= 100 * 2**20

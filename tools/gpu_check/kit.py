"""Gathers into gpu-kit/ all that the check needs beyond a compiler, PyTorch, h5py and pytest."""

import argparse
import io
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterator
from pathlib import Path

from gpu_check import KIT, ROOT

MOST_BYTES = 60 * 2**20  # which leaves 4 of 64 MiB for the tree

WHEELS = ("cloudpickle", "keras", "pillow", "safetensors", "transformers")
# The machine has these, or they come with its PyTorch and pytest. The last only downloads models.
NO_WHEELS = ("filelock", "fsspec", "h5py", "numpy", "packaging", "pygments", "hf_xet")

# Parts of the system's packages that nothing links to, and that would bring much else along.
UNUSED = re.compile(r"libgloo|libhdf5.*(fortran|_cpp|_hl|_java|\.a$)|/usr/include/.*\.mod$")
# The other machine's own, which may be newer than these but not older.
BASIC_LIBRARIES = re.compile(r"/(ld-linux.*|lib(c|m|dl|pthread|resolv|stdc\+\+|gcc_s|gomp))\.so")


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True, cwd=ROOT)


def with_targets(path: Path) -> Iterator[Path]:
    """It, and whatever its links lead through."""
    yield (path := path.parent.resolve() / path.name)
    if path.is_symlink():
        yield from with_targets(path.parent / path.readlink())


def boost_headers() -> list[str]:
    """Only those that the engine includes, since all of Boost would not fit."""
    needed = output_of("c++", "-M", "-x", "c++", "/usr/include/boost/crc.hpp").split()
    # Another compiler reads other files of this folder.
    needed += map(str, Path("/usr/include/boost/config").rglob("*.hpp"))
    return [name for name in needed if name.startswith("/usr/include/boost/")]


def system_files() -> set[Path]:
    """Those of the -dev packages and pkgconf, and all the libraries that these load."""
    listed = output_of("tools/install-packages.sh", "test", "--list").split()
    packages = [name for name in listed if name.endswith("-dev") and name != "python3-dev"]
    wanted = re.compile(r"/usr/(include|lib|share/(cmake|pkgconfig))/")
    names = [
        name
        for name in output_of("dpkg", "--listfiles", *packages).splitlines()
        if wanted.match(name) and not UNUSED.search(name) and Path(name).is_file()
    ]
    names += boost_headers()
    programs = [name for name in names if name.endswith(".so")] + ["/usr/bin/pkgconf"]
    loaded = re.findall(r"=> (/\S+)", output_of("ldd", *programs))
    names += programs + [name for name in loaded if not BASIC_LIBRARIES.search(name)]
    # Programs ask for a library by the name that it has in itself.
    for name in programs[:-1]:
        names += map(str, Path(name).resolve().parent.glob(f"{Path(name).name}.*"))
    return {path for name in names for path in with_targets(Path(name))}


def pack_system() -> None:
    site = Path(sysconfig.get_path("purelib"))
    with tarfile.open(KIT / "system.tar.xz", "w:xz") as archive:
        for path in sorted(system_files()):
            entry = archive.gettarinfo(path, str(path.relative_to("/")))
            if entry.issym():
                target = next(with_targets(path.parent / path.readlink()))
                entry.linkname = os.path.relpath(target, path.parent)
                archive.addfile(entry)
                continue
            content = path.read_bytes()
            if path.suffix == ".pc":  # whose private needs are for static linking, and are not here
                content = re.sub(rb"(?m)^Requires.private:.*", b"", content)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        # PyTorch's wheels lack these headers, which their own include.
        for name in ("crt", "nv"):
            folder = next(site.glob(f"nvidia/**/include/**/{name}"))
            archive.add(folder, f"cuda/include/{name}")


def download_wheels(python_version: str) -> None:
    pins = (ROOT / "tools" / "requirements-test.txt").read_text().split()
    wanted = [next((pin for pin in pins if pin.startswith(f"{n}==")), n) for n in WHEELS]
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 29)]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={python_version}", *platforms]
    output_of(sys.executable, "-m", "pip", "download", *options, f"--dest={KIT}/wheels", *wanted)
    for wheel in (KIT / "wheels").iterdir():
        if wheel.name.lower().partition("-")[0] in NO_WHEELS:
            wheel.unlink()


def copy_data(data: Path, fashion: Path) -> None:
    shutil.copytree(
        data / "crop",
        KIT / "data" / "crop",
        ignore=shutil.ignore_patterns("*.tsv"),
        copy_function=shutil.copyfile,
    )
    (KIT / "data" / "crop").chmod(0o755)
    files = {"keras": [data / "keras" / "mlperf-tiny-resnet.h5"], "fashion": fashion.glob("t10k-*")}
    for folder, sources in files.items():
        (KIT / "data" / folder).mkdir()
        for source in sources:
            shutil.copyfile(source, KIT / "data" / folder / source.name)


def keep_references() -> None:
    """The tests that use them run here, on the emulator, and leave the CPU's results behind."""
    (KIT / "references").mkdir()
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "reference and emulated"],
        env=os.environ | kit_variables(),
        cwd=ROOT,
        check=True,
    )


def kit_variables() -> dict[str, str]:
    return {
        "ABREAST_DATA": str(KIT / "data"),
        "ABREAST_FASHION": str(KIT / "data" / "fashion"),
        "ABREAST_REFERENCES": str(KIT / "references"),
    }


def list_tests() -> list[str]:
    listing = output_of(sys.executable, "-m", "pytest", "-q", "--collect-only", "-m", "gpu")
    return [line for line in listing.splitlines() if "::" in line]


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-kit", description=__doc__)
    parser.add_argument("--python-version", required=True, help="of the machine with the card")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    parser.add_argument("--fashion", type=Path, required=True)
    arguments = parser.parse_args()
    if not (arguments.data / "crop").is_dir():
        parser.error(f"{arguments.data} is absent; docs/performance.md says what it holds")
    shutil.rmtree(KIT, ignore_errors=True)
    KIT.mkdir()
    pack_system()
    download_wheels(arguments.python_version)
    copy_data(arguments.data, arguments.fashion)
    keep_references()
    size = sum(file.stat().st_size for file in KIT.rglob("*") if file.is_file())
    if size > MOST_BYTES:
        sys.exit(f"error: the kit has {size / 2**20:.0f} MiB, and {MOST_BYTES // 2**20} must do")
    # Last, so that a kit which has this file is whole.
    contents = {"python": arguments.python_version, "tests": list_tests()}
    (KIT / "kit.json").write_text(json.dumps(contents, indent=1))
    print(f"{KIT.name}/ has {size / 2**20:.0f} MiB. Take it along, and run `make gpu-check` there.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

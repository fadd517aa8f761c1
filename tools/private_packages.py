"""Unpacks the Debian or Ubuntu packages that a build lacks into a folder of its own.

That needs no root and changes nothing on the system. The packages come from the mirrors that the
system's apt is set to use, so they suit its compiler and its C++ library.
"""

import os
import re
import shutil
import sysconfig
from pathlib import Path

from wheel_bundle import output_of

# pip brings CMake and Ninja, and the rest are not libraries.
NOT_FOR_PIP = {"ccache", "cmake", "g++", "ninja-build", "python3", "python3-venv"}


def installed() -> set[str]:
    listing = output_of("dpkg-query", "--show", "--showformat=${Package} ${db:Status-Status}\n")
    return set(re.findall(r"(?m)^(\S+) installed$", listing))


def has_python_headers() -> bool:
    return Path(sysconfig.get_path("include"), "Python.h").exists()


def missing() -> list[str]:
    """It is empty on other systems, where CMake names what it cannot find."""
    if shutil.which("apt-get") is None:
        return []
    wanted = set(
        output_of(
            "bash", Path(__file__).with_name("install-packages.sh"), "build", "--list"
        ).split()
    )
    wanted.remove("python3-dev")
    if not has_python_headers():
        wanted.add(f"libpython{sysconfig.get_python_version()}-dev")
    return sorted(wanted - NOT_FOR_PIP - installed())


def download(packages: list[str], folder: Path) -> list[Path]:
    """Returns their files and those of what they depend on, but for any that are installed."""
    for name in ("lists", "archives"):
        (folder / name / "partial").mkdir(parents=True)
    settings = [
        f"Dir::State::Lists={folder / 'lists'}",
        f"Dir::Cache={folder}",
        "Debug::NoLocking=1",
    ]
    apt = ["apt-get", "--yes", *(f"--option={setting}" for setting in settings)]
    output_of(*apt, "update")
    output_of(*apt, "install", "--download-only", "--no-install-recommends", *packages)
    present = installed()
    return [x for x in folder.glob("archives/*.deb") if x.name.partition("_")[0] not in present]


def relocate(root: Path, libraries: Path) -> None:
    for file in (x for x in root.rglob("*.pc") if not x.is_symlink()):
        file.write_text(file.read_text().replace("/usr", f"{root}/usr"))
    # A package of headers links to its library, which the system may have already.
    for link in [x for x in libraries.glob("*.so") if not x.exists()]:
        stem = link.readlink().name.partition(".so")[0]
        for file in Path("/", libraries.relative_to(root)).glob(f"{stem}.so.*"):
            if not (libraries / file.name).is_symlink():
                (libraries / file.name).symlink_to(file)
    # CMake would ask this script, which answers with the system's folders.
    (root / "usr/bin/h5cc").unlink(missing_ok=True)


def unpack(packages: list[str], folder: Path) -> dict[str, str]:
    """Returns the environment variables by which a build finds them."""
    print("Fetching, for this build alone:", *packages, flush=True)
    root = folder / "root"
    for file in download(packages, folder):
        output_of("dpkg-deb", "--extract", file, root)
    machine, usr = output_of("c++", "-print-multiarch").strip(), root / "usr"
    libraries = usr / "lib" / machine
    relocate(root, libraries)
    paths = {
        "CMAKE_PREFIX_PATH": [usr],
        "CPLUS_INCLUDE_PATH": [usr / "include", usr / "include" / machine],
        "LIBRARY_PATH": [libraries],
        "LD_LIBRARY_PATH": [libraries, root / "lib" / machine],
        "PKG_CONFIG_PATH": [libraries / "pkgconfig", usr / "share/pkgconfig"],
    }
    return {
        name: os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))
        for name, folders in paths.items()
    }

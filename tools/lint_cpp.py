"""Runs clang-format and clang-tidy on all the C++, or on the files named."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CLANG_FORMAT = os.environ.get("CLANG_FORMAT", "clang-format-22")
CLANG_TIDY = os.environ.get("CLANG_TIDY", "clang-tidy-22")
INCLUDED_SOURCE = re.compile(r'^#include "(.*\.cpp)"$', re.MULTILINE)


def flags_for_clang(command: str) -> tuple[str, ...]:
    """A compile command's flags, less GCC's precompiled header and OpenMP."""
    words = iter(shlex.split(command)[1:])
    flags = []
    for word in words:
        if word in ("-include", "-o", "-c"):
            next(words)
        elif word not in ("-fopenmp", "-Winvalid-pch"):
            flags.append(word)
    return tuple(flags)


def concatenate(files: list[Path]) -> tuple[str, list[str]]:
    """The files as one text, and the place that each of its lines comes from."""
    lines, places = [], []
    included: set[str] = set()
    for file in files:
        own = file.read_text().splitlines()
        lines += ["" if line in included else line for line in own]
        places += [f"{file}:{number}" for number in range(1, len(own) + 1)]
        included |= {line for line in own if line.startswith("#include")}
    return "\n".join(lines) + "\n", places


def tidy(files: list[Path], flags: tuple[str, ...]) -> bool:
    """Lints files of one folder as one text, since most of the time goes in their headers.

    A unit that only included them would not do, because some checks look at the main file alone.
    """
    text, places = concatenate(files)
    # One instruction set is enough to lint a kernel, which is otherwise read once for each.
    # libstdc++ 12's own stable_sort calls a deprecated function; GCC still checks our calls.
    extra = ["-DHWY_COMPILE_ONLY_STATIC", "-Wno-deprecated-declarations"]
    extra += ["-iquote", str(files[0].parent)]
    with tempfile.NamedTemporaryFile("w", suffix=".cpp", dir=BUILD) as unit:
        print(text, end="", file=unit, flush=True)
        main = unit.name if len(files) > 1 else str(files[0])
        command = [CLANG_TIDY, "--quiet", main, "--", *flags, *extra]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        place = re.compile(re.escape(unit.name) + r":(\d+)")
        report = result.stdout or result.stderr
        print(place.sub(lambda match: places[int(match[1]) - 1], report), flush=True)
    return result.returncode == 0


def units_of(sources: list[Path]) -> list[tuple[list[Path], tuple[str, ...]]]:
    """Joins the files of each folder that has a unity build. The largest units come first."""
    flags: dict[Path, tuple[str, ...]] = {}
    joined: set[Path] = set()
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        files = [Path(entry["file"])]
        if files[0].suffix == ".cxx":
            files = [Path(name) for name in INCLUDED_SOURCE.findall(files[0].read_text())]
            joined |= set(files)
        flags = dict.fromkeys(files, flags_for_clang(entry["command"])) | flags
    # The examples, and a file that stands in for another in some builds, compile as the library.
    usual = flags[ROOT / "src" / "apps" / "program" / "trainer.cpp"]
    units = defaultdict(list)
    for file in sources:
        units[file.parent if file in joined else file].append(file)
    largest_first = sorted(units.values(), key=len, reverse=True)
    return [(files, flags.get(files[0], usual)) for files in largest_first]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--reformat", action="store_true", help="only rewrite the layout")
    arguments = parser.parse_args()
    files: list[Path] = [file.resolve() for file in arguments.files] or [
        file
        for folder in ("examples", "include", "python", "recipes", "src", "tests")
        for file in sorted((ROOT / folder).rglob("*"))
        if file.suffix in (".h", ".cpp")
    ]
    mode = ["-i"] if arguments.reformat else ["--dry-run", "--Werror"]
    status = subprocess.run([CLANG_FORMAT, *mode, *files], check=False).returncode
    if arguments.reformat:
        return status

    units = units_of([file for file in files if file.suffix == ".cpp"])
    with ThreadPoolExecutor(arguments.jobs) as pool:
        clean = list(pool.map(lambda unit: tidy(*unit), units))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} units are clean")
    return 0 if status == 0 and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())

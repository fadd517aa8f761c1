"""Runs clang-format and clang-tidy on all the C++, or on the files named."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CLANG_FORMAT = os.environ.get("CLANG_FORMAT", "clang-format-22")
CLANG_TIDY = os.environ.get("CLANG_TIDY", "clang-tidy-22")


def flags_for_clang(command: str) -> list[str]:
    """A compile command's flags, less GCC's precompiled header and OpenMP."""
    words = iter(shlex.split(command)[1:])
    flags = []
    for word in words:
        if word in ("-include", "-o", "-c"):
            next(words)
        elif word not in ("-fopenmp", "-Winvalid-pch"):
            flags.append(word)
    return flags


def tidy(file: Path, flags: list[str]) -> bool:
    # One instruction set is enough to lint a kernel, which is otherwise read once for each.
    # libstdc++ 12's own stable_sort calls a deprecated function; GCC still checks our calls.
    extra = ["-DHWY_COMPILE_ONLY_STATIC", "-Wno-deprecated-declarations"]
    command = [CLANG_TIDY, "--quiet", str(file), "--", *flags, *extra]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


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

    database = json.loads((ROOT / "build" / "compile_commands.json").read_text())
    flags = {Path(entry["file"]): flags_for_clang(entry["command"]) for entry in database}
    # A file that stands in for another in some builds compiles as the library does. So
    # do the examples.
    neighbours = flags[ROOT / "src" / "program" / "model.cpp"]
    sources = [file for file in files if file.suffix == ".cpp"]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        clean = list(pool.map(lambda file: tidy(file, flags.get(file, neighbours)), sources))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    return 0 if status == 0 and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())

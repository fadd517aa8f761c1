"""Checks that each folder of src/ includes only those before it, and LibTorch where allowed."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Lowest first, and whether the folder may include LibTorch, directly or through another header.
FOLDERS = {
    "base": False,
    "kernels": False,
    "report": False,
    "cluster": False,
    "doctor": False,
    "graph": False,
    "plan": False,
    "health": False,
    "checkpoint": False,
    "comm": True,
    "model": True,
    "keras": True,
    "data": True,
    "modules": True,
    "worker": True,
    "supervisor": False,
    "api": False,
    "cli": False,
    "program": True,
}
INCLUDE = re.compile(r'^\s*#\s*include\s*([<"])([^>"]+)', re.MULTILINE)
LIBTORCH = ("ATen/", "c10/", "torch/")


def reaches_libtorch(root: Path, header: str, seen: set[str]) -> bool:
    if header.startswith(LIBTORCH):
        return True
    if header in seen or not (root / header).is_file():
        return False
    seen.add(header)
    included = INCLUDE.findall((root / header).read_text())
    return any(reaches_libtorch(root, name, seen) for _, name in included)


def faults(root: Path) -> Iterator[str]:
    order = list(FOLDERS)
    for file in sorted([*root.rglob("*.h"), *root.rglob("*.cpp")]):
        folder = file.relative_to(root).parts[0]
        if folder not in FOLDERS:
            yield f"{file}: {folder} is not in the list of folders"
            continue
        for bracket, header in INCLUDE.findall(file.read_text()):
            target = header.split("/")[0]
            ours = bracket == '"' or target in FOLDERS
            if ours and target not in order[: order.index(folder) + 1]:
                yield f"{file}: {folder} may not include {header}"
            elif not FOLDERS[folder] and reaches_libtorch(root, header, set()):
                yield f"{file}: {folder} may not use LibTorch, which {header} brings in"


def main() -> int:
    found = list(faults(Path(sys.argv[1])))
    print("\n".join(found) or "The folders are in order.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())

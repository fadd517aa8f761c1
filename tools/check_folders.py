"""Checks that each folder of src/ includes only those before it, and LibTorch where allowed."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Lowest first, and whether the folder may include LibTorch, directly or through another header.
FOLDERS = {
    "base": False,
    "kernels": False,
    "core/graph": False,
    "core/report": False,
    "core/hardware": False,
    "core/plan": False,
    "core/data": False,
    "core/checkpoint": False,
    "core/job": False,
    "runtime/memory": True,
    "runtime/device": True,
    "runtime/comm": True,
    "runtime/sharding": True,
    "runtime/sharding/rules": True,
    "runtime/worker": True,
    "runtime/executor": True,
    "runtime/profiler": True,
    "train/optim": True,
    "train/layers": True,
    "train/loss": True,
    "train/modules": True,
    "train/model": True,
    "train/data": True,
    "train/checkpoint": True,
    "train/trainer": True,
    "train/loops": True,
    "frontends/common": True,
    "frontends/keras": True,
    "frontends/torch": True,
    "frontends/cpp": True,
    "agent/health": False,
    "agent/cluster": False,
    "agent/network": False,
    "agent/supervisor": False,
    "agent/run": False,
    "agent/ranks": False,
    "apps/doctor/rules": False,
    "apps/doctor": False,
    "apps/cli": False,
    "apps/abreast": False,
    "apps/worker": True,
    "apps/program": True,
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
        folder = str(file.parent.relative_to(root))
        if folder not in FOLDERS:
            yield f"{file}: {folder} is not in the list of folders"
            continue
        for bracket, header in INCLUDE.findall(file.read_text()):
            target = str(Path(header).parent)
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

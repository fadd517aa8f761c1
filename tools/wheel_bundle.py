"""Makes a wheel need nothing but PyTorch, and say which PyTorch that is.

usage: wheel_bundle.py WHEEL FOLDER
"""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

# PyTorch brings these, and a second copy of any would break it.
FROM_TORCH = ("libtorch*", "libc10*", "libgomp.so*")
# These are compiled in. Each is named by a header, as the others are by their shared libraries.
HEADERS = (
    *("boost/crc.hpp", "cereal/cereal.hpp", "CLI/CLI.hpp", "gloo/algorithm.h"),
    *("nlohmann/json.hpp", "protozero/pbf_writer.hpp", "utf8cpp/utf8.h"),
)


def output_of(*words: object) -> str:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # for patchelf
    result = subprocess.run(
        list(map(str, words)),
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        sys.exit(f"error: {' '.join(map(str, words))} failed:\n{result.stderr}")
    return result.stdout


def licences(libraries: list[Path]) -> dict[str, str]:
    """The texts by name, from the Debian packages that the libraries and the headers came in."""
    # auditwheel has put a digest into each name.
    names = [re.sub(r"-[0-9a-f]{8}(?=\.)", "", library.name) for library in libraries]
    owners = output_of("dpkg-query", "--search", *(f"*/{name}" for name in (*names, *HEADERS)))
    packages = {re.split("[:,]", line)[0] for line in owners.splitlines()}
    texts = {name: Path("/usr/share/doc", name, "copyright").read_text() for name in packages}
    for name in set(re.findall(r"common-licenses/([\w.-]*\w)", "".join(texts.values()))):
        if (path := Path("/usr/share/common-licenses", name)).exists():
            texts[f"common-licenses/{name}"] = path.read_text()
    return texts


def repair(wheel: Path, folder: Path) -> Path:
    """Returns a wheel with the libraries inside, in a folder that has no other."""
    excluded = [f"--exclude={pattern}" for pattern in FROM_TORCH]
    output_of(sys.executable, "-m", "auditwheel", "repair", *excluded, "-w", folder, wheel)
    (repaired,) = folder.glob("*.whl")
    return repaired


def bundle(wheel: Path, destination: Path) -> None:
    """Writes a wheel such as abreast-0.1.0+torch2.14.1.cu130-cp311-cp311-manylinux_2_35_x86_64."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output_of(sys.executable, "-m", "wheel", "unpack", "-d", folder, repair(wheel, folder))
        (info,) = folder.glob("*/*.dist-info")
        for title, text in licences(list(info.parent.glob("abreast.libs/*"))).items():
            (path := info / "licenses" / "bundled" / title).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_text(text)
        torch_version = (info.parent / "abreast" / "built-for.txt").read_text().strip()
        label = "+torch" + torch_version.replace("+", ".")
        metadata = (info / "METADATA").read_text()
        metadata = re.sub(r"(?m)^Version: .*", rf"\g<0>{label}", metadata, count=1)
        # The index calls its default build by the bare number, which every other build matches too.
        pin = f"Requires-Dist: torch=={torch_version.partition('+')[0]}"
        (info / "METADATA").write_text(re.sub(r"(?m)^Requires-Dist: torch\b.*", pin, metadata))
        info.rename(info.with_stem(info.stem + label))
        output_of(sys.executable, "-m", "wheel", "pack", "-d", destination, info.parent)


if __name__ == "__main__":
    bundle(Path(sys.argv[1]), Path(sys.argv[2]))

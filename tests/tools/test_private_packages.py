"""pip's build fetches the system's packages for itself. The mirror here is a folder."""

import os
import shutil
import subprocess

import pytest

import private_packages
from wheel_bundle import output_of

pytestmark = pytest.mark.skipif(shutil.which("apt-get") is None, reason="needs apt")


def add_package(mirror, name, files, depends=""):
    tree = mirror / name
    control = (
        f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n"
    )
    control += f"Depends: {depends}\n" if depends else ""
    for path, text in (files | {"DEBIAN/control": control}).items():
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).write_text(text)
    output_of("dpkg-deb", "--build", tree, file := mirror / f"{name}.deb")
    with (mirror / "Packages").open("a") as index:
        digest = output_of("sha256sum", file).split()[0]
        index.write(
            f"{control}Filename: {file.name}\nSize: {file.stat().st_size}\nSHA256: {digest}\n\n"
        )


def test_a_package_and_what_it_needs_are_found_without_being_installed(tmp_path, monkeypatch):
    mirror = tmp_path / "mirror"
    add_package(mirror, "libinner-dev", {"usr/include/inner.h": "#define ANSWER 42"})
    files = {
        "usr/include/outer.h": "#include <inner.h>",
        "usr/share/pkgconfig/outer.pc": "prefix=/usr",
    }
    add_package(mirror, "libouter-dev", files, "libinner-dev, libc6")
    (tmp_path / "sources.list").write_text(f"deb [trusted=yes] copy:{mirror} ./")
    settings = f'Dir::Etc::SourceList "{tmp_path}/sources.list"; Dir::Etc::SourceParts "-";'
    (tmp_path / "apt.conf").write_text(settings + ' Dir::Etc::Parts "-";\n')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))

    variables = private_packages.unpack(["libouter-dev"], tmp_path / "own")
    expanded = subprocess.check_output(
        ["c++", "-E", "-P", "-xc++", "-"],
        input="#include <outer.h>\nANSWER",
        text=True,
        env=os.environ | variables,
    )
    assert expanded.split() == ["42"]
    (described,) = (tmp_path / "own").rglob("outer.pc")
    assert described.read_text() == f"prefix={tmp_path}/own/root/usr"
    assert "libouter-dev" not in private_packages.installed()

"""Makes .venv, with the right PyTorch and what one purpose needs. Does nothing twice."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch_builds
from torch_builds import SetUpError

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
# TensorFlow is only a peer in the benchmarks, and needs an older NumPy than the tests do.
TENSORFLOW_VENV = ROOT / "build" / "tensorflow"
REQUIREMENTS = {
    "programs": [],
    "build": ["package"],
    "wheel": ["package", "wheel"],
    "test": ["package", "test", "models", "wheel"],
    "lint": ["package", "test", "models", "wheel", "lint"],
    "bench": ["package", "test", "models"],
}


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def ask(python: Path | str, program: str) -> str:
    return subprocess.check_output([python, "-W", "ignore", "-c", program], text=True).strip()


class Environment:
    """A virtual environment that remembers what has been done to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.python = path / "bin" / "python"
        self.record = path / "abreast.json"
        self.done: dict[str, str] = {}
        if self.record.exists():
            self.done = json.loads(self.record.read_text())

    def note(self, step: str, state: str) -> None:
        self.done[step] = state
        self.record.write_text(json.dumps(self.done))

    def create(self, python: str) -> None:
        """Starts afresh, unless the environment is somebody else's."""
        if self.record.exists():
            shutil.rmtree(self.path)
        self.done = {}
        run(python, "-m", "venv", self.path)
        self.note("python", python)

    def install(self, *packages: str | Path) -> None:
        run(self.python, "-m", "pip", "install", "--quiet", "--no-compile", *packages)

    def install_requirements(self, name: str) -> None:
        file = ROOT / "tools" / f"requirements-{name}.txt"
        if self.done.get(name) != file.read_text():
            print(f"Installing {file.name} into {self.path.relative_to(ROOT)}", flush=True)
            # These would otherwise replace any PyTorch that is older than they ask for.
            self.install(*["--no-deps"] * (name == "models"), "--requirement", file)
            self.note(name, file.read_text())


def site_packages(venv: Environment) -> Path:
    return Path(ask(venv.python, "import sysconfig; print(sysconfig.get_path('purelib'))"))


def borrow_torch(venv: Environment, python: str) -> None:
    """Lets .venv see the user's packages, so that nothing is installed among them."""
    try:
        folder = Path(ask(python, "import torch; print(torch.__file__)")).parent.parent
    except (OSError, subprocess.CalledProcessError) as error:
        raise SetUpError(
            f"TORCH_PYTHON={python} cannot import torch", "name a Python that has PyTorch"
        ) from error
    venv.create(python)
    (site_packages(venv) / "borrowed-torch.pth").write_text(f"{folder}\n")


def install_torch(venv: Environment, build: str) -> None:
    print(f"Installing PyTorch {torch_builds.TORCH_VERSION} ({build}) into .venv", flush=True)
    venv.create(sys.executable)
    torch = f"torch=={torch_builds.TORCH_VERSION}"
    if build == torch_builds.BUILDS[0].name:
        venv.install(torch)
    else:  # uv knows where PyTorch publishes its other builds
        venv.install("uv")
        uv = venv.path / "bin" / "uv"
        run(uv, "pip", "install", "--python", venv.python, "--torch-backend", build, torch)


def install_cuda_headers(venv: Environment) -> None:
    cuda = ask(venv.python, "import torch; print(torch.version.cuda or '')")
    if packages := torch_builds.cuda_headers(cuda):
        venv.install(*packages)


def link_package(venv: Environment) -> None:
    """Lets it import the package that the build puts together."""
    (site_packages(venv) / "abreast.pth").write_text(f"{ROOT / 'build' / 'python'}\n")


def provide_torch(venv: Environment, own_python: str, build: str) -> None:
    if own_python and build:
        raise SetUpError("TORCH_PYTHON and TORCH_BUILD are both set", "choose one")
    cards = torch_builds.find_cards()
    # A choice that the user made holds for later runs too.
    choice = f"python {own_python}" if own_python else build or venv.done.get("choice", "")
    source = choice or torch_builds.choose_build(cards)
    state = f"{source}, pinned at {torch_builds.TORCH_VERSION}"
    if venv.done.get("torch") != state:
        if source.startswith("python "):
            borrow_torch(venv, source.removeprefix("python "))
        else:
            install_torch(venv, source)
        install_cuda_headers(venv)
        venv.note("torch", state)
    venv.note("choice", choice)
    if cards:
        program = "import torch; print(getattr(torch._C, '_cuda_getArchFlags', str)() or '')"
        torch_builds.check_architectures(cards, ask(venv.python, program).split())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=REQUIREMENTS)
    parser.add_argument("--torch-python", default="")
    builds = ["", "cpu", *(build.name for build in torch_builds.BUILDS)]
    parser.add_argument("--build", default="", choices=builds)
    arguments = parser.parse_args()
    os.environ["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
    try:
        if sys.version_info < (3, 11):  # noqa: UP036 (this runs before we know)
            raise SetUpError("python3 is older than 3.11", "put a newer one first on PATH")
        venv = Environment(VENV)
        provide_torch(venv, arguments.torch_python, arguments.build)
        for name in REQUIREMENTS[arguments.purpose]:
            venv.install_requirements(name)
        link_package(venv)
        if arguments.purpose == "bench":
            tensorflow = Environment(TENSORFLOW_VENV)
            if not tensorflow.done:
                tensorflow.create(sys.executable)
            tensorflow.install_requirements("tensorflow")
    except SetUpError as error:
        print(error, file=sys.stderr)
        return 2
    except subprocess.CalledProcessError as error:
        print(f"error: set-up stopped at: {' '.join(map(str, error.cmd))}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

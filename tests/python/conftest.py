import os
import shutil
import subprocess
from contextlib import closing

import pytest

# Keras is the judge, and must not depend on the cards that it judges.
os.environ.update(KERAS_BACKEND="torch", KERAS_TORCH_DEVICE="cpu", OMP_NUM_THREADS="1")
pytest.register_assert_rewrite("doctor", "harness", "jobs", "judge", "modules", "recipes")

from harness import BUILD, Abreast  # noqa: E402
from scripts import Scripts  # noqa: E402


def has_gpu():
    if shutil.which("nvidia-smi") is None:
        return False
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).returncode == 0


def pytest_collection_modifyitems(items):
    if not has_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU"))


def pytest_sessionfinish(session, exitstatus):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if exitstatus == 0 and "skipped" in reporter.stats and "passed" not in reporter.stats:
        session.exitstatus = 77  # ctest then shows the test as skipped


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    """No test reads or changes what the user's own jobs remember of their links."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def own_mounts():
    """The start of a command that may mount what it likes, unseen by others."""
    prefix = ["unshare", "--map-root-user", "--mount"]
    trial = [*prefix, "mount", "-t", "tmpfs", "none", "/dev/shm"]
    if subprocess.run(trial, capture_output=True, check=False).returncode != 0:
        pytest.skip("may not make a mount namespace")
    return prefix


@pytest.fixture
def abreast(tmp_path):
    with closing(Abreast(tmp_path, "cpu")) as made:
        yield made


@pytest.fixture
def scripts(abreast):
    return Scripts(abreast)


@pytest.fixture
def faulty(abreast):
    """On CPUs, with the worker that has faults on demand."""
    abreast.program = BUILD / "tests" / "stand-in" / "abreast"
    return abreast


@pytest.fixture(params=["cpu", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def anywhere(request, tmp_path):
    """Abreast on each kind of device."""
    return Abreast(tmp_path, request.param)

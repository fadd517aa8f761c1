import gc
import os
import subprocess
from contextlib import closing

import pytest

# Keras gives the reference results, which must not depend on the GPUs under test.
os.environ.update(KERAS_BACKEND="torch", KERAS_TORCH_DEVICE="cpu", OMP_NUM_THREADS="1")
# The GPUs' results are held to those of CPUs, which have no TF32.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
pytest.register_assert_rewrite(
    "basics", "doctor", "harness", "jobs", "keras_reference", "modules", "recipes"
)

from bench.network import Network, can_make_hosts  # noqa: E402
from harness import BUILD, CORES, Abreast, real_card_count  # noqa: E402
from scripts import Scripts  # noqa: E402
from sites import Site  # noqa: E402

GPUS = [
    pytest.param("emulated", marks=pytest.mark.emulated),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector off the libraries' objects, which speeds up import and exit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(100_000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m has made its choice
def pytest_collection_modifyitems(items):
    for item in items:
        if "emulated" in item.fixturenames:
            item.add_marker(pytest.mark.emulated)
        if item.get_closest_marker("gpu") and not real_card_count():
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
    abreast.program = BUILD / "tests" / "faulty" / "abreast"
    return abreast


@pytest.fixture
def site(faulty, tmp_path):
    if len(CORES) < 2 or not can_make_hosts():
        pytest.skip("needs two cores, and the right to make namespaces")
    with Network(tmp_path, ["alpha", "beta", "gamma"]) as network:
        yield Site(faulty, network)


@pytest.fixture(params=["cpu", *GPUS])
def anywhere(request, tmp_path):
    """Abreast on each kind of device."""
    with closing(Abreast(tmp_path, request.param)) as made:
        yield made


@pytest.fixture(params=GPUS)
def gpus(request, tmp_path):
    with closing(Abreast(tmp_path, request.param)) as made:
        yield made


@pytest.fixture
def emulated(tmp_path):
    """For what no real card can be made to do."""
    with closing(Abreast(tmp_path, "emulated")) as made:
        yield made


@pytest.fixture
def on_cpu(tmp_path_factory):
    """For the results that those of GPUs are held to."""
    with closing(Abreast(tmp_path_factory.mktemp("cpu"), "cpu")) as made:
        yield made

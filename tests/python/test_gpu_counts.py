"""What a steady step asks of a GPU, beside PyTorch's own wrappers. `pytest -rP` shows the counts."""

import json

import pytest

import counted_steps
from bench.runner import free_port
from scripts import Scripts


@pytest.fixture
def count(emulated):
    emulated.emulate(2)
    scripts = Scripts(emulated)

    def run(model, way):
        peer = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        ranks = [peer | {"RANK": rank} for rank in "01"] if way in ("DDP", "FSDP2") else [{}]
        for job in [
            scripts.start_file(counted_steps.__file__, model, way, variables=variables)
            for variables in ranks
        ]:
            job.finish(seconds=400)
        counts = counted_steps.per_step(emulated.folder)
        print(model, way, counts)
        return counts

    return run


def test_resnet_has_three_quarters_of_the_launches_of_sync_batch_norm_and_one_wait(count):
    peer = count("resnet", "DDP")
    for ours in [count("resnet", "fit"), count("resnet", "loop")]:
        assert 0 < ours["launches"] <= 0.75 * peer["launches"]
        assert ours["waits"] <= 1


@pytest.mark.parametrize(("way", "wrapper"), [("loop", "DDP"), ("sharded", "FSDP2")])
def test_llama_has_no_more_launches_or_waits(count, emulated, way, wrapper):
    ours, peer = count("llama", way), count("llama", wrapper)
    if way == "sharded":
        print(json.loads((emulated.folder / "run" / "report.json").read_text())["plan"])
    assert 0 < ours["launches"] <= peer["launches"]
    assert ours["waits"] <= peer["waits"]

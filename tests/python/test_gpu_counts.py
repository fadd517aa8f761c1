"""What a steady step asks of a GPU, beside PyTorch's own wrappers. `pytest -rP` prints it."""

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


def test_a_llama_loop_has_no_more_launches_than_ddp(count):
    """It has one more wait, before the update, so that a fault cannot spoil the weights."""
    ours, peer = count("llama", "loop"), count("llama", "DDP")
    assert 0 < ours["launches"] <= peer["launches"]
    assert ours["waits"] <= peer["waits"] + 1


def test_a_sharded_llama_has_no_more_waits_than_fsdp2(count, emulated):
    """It has more launches: within its limit it reduces matrix by matrix, and FSDP2 by blocks."""
    ours, peer = count("llama", "sharded"), count("llama", "FSDP2")
    assert json.loads((emulated.folder / "run" / "plan.json").read_text())["pooling"]["groups"]
    assert 0 < ours["launches"] <= 683
    assert ours["waits"] <= peer["waits"]

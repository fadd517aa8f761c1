"""A script gives with Abreast's Trainer what it gives with that of transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file

from scripts import Scripts

pytest.importorskip("transformers")

SCRIPT = """
    import json, signal, transformers
    out, options, arguments, setting = sys.argv[1], *map(json.loads, sys.argv[2:])
    if options:
        from abreast.transformers import Trainer
        abreast.start(out=out + ".job", **options)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        from transformers import Trainer

    transformers.set_seed(0)
    width, layers = setting.get("size", (16, 2))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(
        vocab_size=50, hidden_size=width, intermediate_size=2 * width, num_hidden_layers=layers,
        num_attention_heads=2))
    if setting.get("lora"):
        import peft
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    rows = [{"ids": torch.randint(1, 50, (int(n),))} for n in torch.randint(2, 12, (66,))]

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence([row["ids"] for row in rows], batch_first=True)
        labels = ids.masked_fill(ids == 0, -100)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}

    def metrics(prediction):
        known = prediction.label_ids != -100
        return {"tokens": int(known.sum()), "score": float(prediction.predictions[known].std())}

    class Counter(transformers.TrainerCallback):
        def __init__(self):
            self.steps = []
        def on_step_end(self, args, state, control, **_):
            self.steps.append(state.global_step)
        def on_pre_optimizer_step(self, args, state, control, **_):
            is_due = (state.global_step, abreast.rank()) == (setting.get("dies"), 1)
            if is_due and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
        def on_log(self, args, state, control, **_):
            if state.is_world_process_zero:
                print("logged", state.global_step)

    usual = dict(
        per_device_train_batch_size=8, per_device_eval_batch_size=8, num_train_epochs=3,
        gradient_accumulation_steps=2, learning_rate=0.01, adam_epsilon=1e-4, logging_steps=2,
        eval_strategy="epoch", save_steps=4, remove_unused_columns=False, disable_tqdm=True)
    trainer = Trainer(
        model, transformers.TrainingArguments(out, **usual | arguments), data_collator=collate,
        train_dataset=rows[:45], eval_dataset=rows[45:], compute_metrics=metrics,
        callbacks=[counter := Counter()])
    if setting.get("patience"):
        trainer.add_callback(transformers.EarlyStoppingCallback(setting["patience"]))
    trainer.train(setting.get("resume"))
    predicted = trainer.predict(rows[45:]).metrics["test_score"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        logs = [{name: entry[name] for name in entry if not name.endswith(("runtime", "second"))}
                for entry in trainer.state.log_history]
        print("result", json.dumps({"logs": logs, "steps": counter.steps, "predicted": predicted}))
"""


def run(scripts, out, options=None, arguments=None, **setting):
    words = map(json.dumps, [options, arguments or {}, setting])
    lines = scripts.start(SCRIPT, out, *words).finish(seconds=300).splitlines()
    (result,) = (json.loads(line.removeprefix("result")) for line in lines if "result" in line)
    folder = scripts.folder / out
    return result | {
        "logged": [line for line in lines if line.startswith("logged")],
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*")),
        "weights": load_file(next(folder.glob("*.safetensors"))),
    }


def assert_same(actual, expected, bound=1e-4, but=()):
    torch.testing.assert_close(actual["weights"], expected["weights"], atol=bound, rtol=0)
    assert actual["logs"] == [pytest.approx(entry, rel=10 * bound) for entry in expected["logs"]]
    assert actual["predicted"] == pytest.approx(expected["predicted"], rel=10 * bound)
    for name in {"steps", "logged", "files"}.difference(but):
        assert actual[name] == expected[name]


def test_training_evaluation_saving_resuming_and_recovery(anywhere):
    scripts = Scripts(anywhere)
    expected = run(scripts, "plain")
    assert_same(run(scripts, "ours", scripts.uneven()), expected)
    assert [device["samples"] for device in scripts.report("ours.job")["devices"]] == [33, 102]

    resumed = run(scripts, "resumed", scripts.uneven(), resume="ours/checkpoint-4")
    assert_same(resumed, run(scripts, "plain-resumed", resume="plain/checkpoint-4"))

    assert_same(run(scripts, "struck", scripts.uneven(), dies=4), expected)
    assert "restarted" in [event["kind"] for event in scripts.report("struck.job")["events"]]


def test_lora_in_bfloat16(scripts):
    arguments = {"bf16": True, "use_cpu": True}
    expected = run(scripts, "plain", None, arguments, lora=True)
    assert_same(run(scripts, "ours", scripts.uneven(), arguments, lora=True), expected, bound=4e-3)


def test_early_stopping_loads_the_best_model(scripts):
    arguments = {"load_best_model_at_end": True, "save_strategy": "epoch", "num_train_epochs": 9}
    expected = run(scripts, "plain", None, arguments, patience=1)
    assert len(expected["steps"]) < 27
    assert_same(run(scripts, "ours", scripts.uneven(), arguments, patience=1), expected)


def test_a_model_that_fits_no_one_device(anywhere):
    """Its weights, their gradients and Adam's moments take 80 MiB."""
    scripts, size = Scripts(anywhere), (256, 8)
    arguments = {"num_train_epochs": 1, "save_steps": 2, "learning_rate": 1e-4}
    options = scripts.runner.devices(2) | {"memory_limit": "72MiB"}
    expected = run(scripts, "plain", None, arguments, size=size)
    assert_same(run(scripts, "ours", options, arguments, size=size), expected)
    assert all(x["peak_memory_bytes"] < 72 << 20 for x in scripts.report("ours.job")["devices"])
    resumed = run(scripts, "resumed", options, arguments, size=size, resume="ours/checkpoint-2")
    torch.testing.assert_close(resumed["weights"], expected["weights"], atol=1e-4, rtol=0)


def test_another_way_to_save_memory_is_refused(scripts):
    words = map(json.dumps, [scripts.uneven(), {"auto_find_batch_size": True}, {}])
    job = scripts.start(SCRIPT, "ours", *words)
    job.finish(status=2)
    assert "leave auto_find_batch_size out" in job.stderr

"""Fine-tunes MiniLM with a Trainer, to tell which of Python's packages a docstring comes from.

usage: python -m bench.peers.fine_tune abreast|transformers FOLDER
"""

import ast
import json
import os
import random
import resource
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest", "xml")
# Each way of running would draw other masks, and then the scores could not be compared.
NO_DROPOUT: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BATCH, STEPS, WARM_UP, HELD_OUT, LONGEST = 32, 45, 5, 300, 64


def docstrings() -> list[tuple[str, int]]:
    found = {}
    for label, package in enumerate(PACKAGES):
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    found[ast.get_docstring(node) or ""] = label
    del found[""]
    return random.Random(0).sample(list(found.items()), len(found))


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())


def main(library: str, folder: str) -> None:
    trainer_class: Any = transformers.Trainer
    if library == "abreast":
        from abreast.transformers import Trainer

        trainer_class = Trainer
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows = [
        {**tokenizer(text, truncation=True, max_length=LONGEST), "label": label}
        for text, label in docstrings()
    ]
    ranks = int(os.environ.get("WORLD_SIZE", "1"))  # Only under torchrun is it set by now.
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH // ranks,
        per_device_eval_batch_size=BATCH,
        max_steps=STEPS,
        learning_rate=2e-4,
        dataloader_drop_last=True,
        save_strategy="no",
        use_cpu=True,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
    )
    trainer = trainer_class(
        transformers.AutoModelForSequenceClassification.from_pretrained(
            MODEL, num_labels=len(PACKAGES), **NO_DROPOUT
        ),
        arguments,
        train_dataset=rows[HELD_OUT:],
        processing_class=tokenizer,
        compute_metrics=lambda x: {"accuracy": (x.predictions.argmax(1) == x.label_ids).mean()},
        callbacks=[clock := Clock()],
    )
    trainer.train()
    scores = trainer.evaluate(rows[:HELD_OUT])
    if trainer.is_world_process_zero():
        seconds = clock.times[-1] - clock.times[WARM_UP - 1]
        measured = {
            "samples_per_second": BATCH * (STEPS - WARM_UP) / seconds,
            "peak_resident_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        }
        print("result", json.dumps([measured, scores["eval_accuracy"], scores["eval_loss"]]))


if __name__ == "__main__":
    main(*sys.argv[1:])

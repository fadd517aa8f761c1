"""A Lightning script gives with Abreast's strategy what it gives on one device."""

import csv
import json

import pytest
import torch

from scripts import Scripts

pytest.importorskip("lightning")

SCRIPT = """
    import json, signal, lightning, torchmetrics
    from lightning.pytorch import callbacks, loggers
    from abreast.lightning import AbreastStrategy
    out, options, arguments, setting = sys.argv[1], *map(json.loads, sys.argv[2:])
    width, depth = setting.get("size", (8, 0))

    class Automatic(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(6, width, bias=False), nn.BatchNorm1d(width),
                                      *(nn.Linear(width, width) for _ in range(depth)), nn.Tanh())
            self.head = nn.Linear(width, 3)
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
            self.steps = []
        def forward(self, x):
            return self.head(self.body(x))
        def loss(self, batch):
            self.steps.append(self.global_step)
            is_due = (len(self.steps), abreast.rank()) == (setting.get("dies"), 1)
            if is_due and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            loss = functional.cross_entropy(self(batch[0]), batch[1]).sqrt()
            self.log("loss", loss, on_step=True, on_epoch=True)
            return loss
        def training_step(self, batch):
            return self.loss(batch)
        def validation_step(self, batch):
            self.accuracy(scores := self(batch[0]), batch[1])
            self.log_dict({"accuracy": self.accuracy,
                           "held_out": functional.cross_entropy(scores, batch[1])})
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), setting.get("rate", 0.03), eps=1e-4)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]

    class Manual(Automatic):
        automatic_optimization = False
        def training_step(self, batch):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                self.clip_gradients(optimizer, 0.1, "norm")
                optimizer.step()
        def configure_optimizers(self):
            return [torch.optim.SGD(x.parameters(), 0.5, 0.9) for x in (self.body, self.head)]

    torch.manual_seed(0)
    model = Manual() if setting.get("manual") else Automatic()
    train, held_out = (
        DataLoader(TensorDataset(torch.randn(n, 6), torch.randint(3, (n,))), 8, shuffle=n == 45)
        for n in (45, 21))
    if options:
        arguments["strategy"] = AbreastStrategy(out=out + ".job", **options)
    else:
        arguments["devices"] = 1
    trainer = lightning.Trainer(
        **{"max_epochs": 3} | arguments, logger=loggers.CSVLogger(out), log_every_n_steps=2,
        enable_progress_bar=False,
        callbacks=[callbacks.ModelCheckpoint(out, "{epoch}", save_top_k=-1),
                   callbacks.EarlyStopping("held_out", patience=setting.get("patience", 9))])
    trainer.fit(model, train, held_out, ckpt_path=setting.get("resume"))
    (scores,) = trainer.validate(model, held_out, verbose=False)
    trainer.save_checkpoint(out + "/final.ckpt")
    if trainer.is_global_zero:
        print("result", json.dumps({"steps": model.steps, "scores": scores}))
"""


def run(scripts, out, options=None, arguments=None, **setting):
    words = map(json.dumps, [options, arguments or {}, setting])
    lines = scripts.start(SCRIPT, out, *words).finish(seconds=300).splitlines()
    (result,) = (json.loads(line.removeprefix("result")) for line in lines if "result" in line)
    folder = scripts.folder / out
    stored = torch.load(folder / "final.ckpt", map_location="cpu")
    return result | {
        "files": sorted(str(path.relative_to(folder)) for path in folder.rglob("*")),
        "tensors": [stored["state_dict"], [x["state"] for x in stored["optimizer_states"]]],
        "logs": [
            {name: float(value) for name, value in row.items() if value}
            for path in sorted(folder.rglob("metrics.csv"))
            for row in csv.DictReader(path.read_text().splitlines())
        ],
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual["tensors"], expected["tensors"], atol=1e-4, rtol=0)
    assert actual["scores"] == pytest.approx(expected["scores"], rel=1e-3)
    assert actual["logs"] == [pytest.approx(row, rel=1e-3) for row in expected["logs"]]
    assert (actual["steps"], actual["files"]) == (expected["steps"], expected["files"])


def test_training_validation_checkpoints_and_resuming(anywhere):
    scripts, arguments = Scripts(anywhere), {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1}
    assert_same(
        run(scripts, "ours", scripts.uneven(), arguments), run(scripts, "plain", {}, arguments)
    )
    assert [device["samples"] for device in scripts.report("ours.job")["devices"]] == [33, 102]
    assert_same(
        run(scripts, "resumed", scripts.uneven(), arguments, resume="ours/epoch=0.ckpt"),
        run(scripts, "plain-resumed", {}, arguments, resume="plain/epoch=0.ckpt"),
    )


def test_manual_optimization_and_early_stopping(scripts):
    arguments, setting = {"max_epochs": 20}, {"manual": True, "patience": 1}
    expected = run(scripts, "plain", {}, arguments, **setting)
    assert len(expected["steps"]) < 240
    assert_same(run(scripts, "ours", scripts.uneven(), arguments, **setting), expected)


@pytest.mark.parametrize("step", [7, 9])
def test_a_worker_that_dies_costs_nothing(scripts, step):
    actual = run(scripts, "struck", scripts.uneven(), dies=step)
    assert "restarted" in [event["kind"] for event in scripts.report("struck.job")["events"]]
    expected = run(scripts, "plain")
    assert set(actual["files"]) >= set(expected["files"])  # The logger begins a second version.
    assert_same(actual | {"files": expected["files"]}, expected)


def test_a_model_that_fits_no_one_device(anywhere):
    """Its weights, their gradients and Adam's moments take 80 MiB."""
    scripts, setting = Scripts(anywhere), {"size": (512, 20), "rate": 1e-5}
    options, arguments = scripts.runner.devices(2) | {"memory_limit": "64MiB"}, {"max_epochs": 2}
    expected = run(scripts, "plain", {}, arguments, **setting)
    assert_same(run(scripts, "ours", options, arguments, **setting), expected)
    assert all(x["peak_memory_bytes"] < 64 << 20 for x in scripts.report("ours.job")["devices"])
    resumed = run(scripts, "resumed", options, arguments, resume="ours/epoch=0.ckpt", **setting)
    assert resumed["steps"] == expected["steps"][6:]

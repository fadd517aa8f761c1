"""One small job that has every kind of state, for the tests that disturb it."""

import numpy as np

from harness import CORES, architecture, random

MODEL = architecture(
    (4, 3),
    ("GRU", {"units": 8, "name": "gru"}),
    ("BatchNormalization", {"name": "norm"}),
    ("Dropout", {"rate": 0.2, "name": "drop"}),
    ("Dense", {"units": 1, "name": "head"}),
    optimizer={"class_name": "SGD", "config": {"learning_rate": 0.01, "momentum": 0.9}},
    metrics=["mse"],
)
X, Y = random(400, 4, 3), random(400)

# Ten steps an epoch, the last of them short.
BASE = {"validation_split": 0.25, "epochs": 6}
REPLICAS = BASE | {"workers": 2, "shares": "3,2"}
FIRST, SECOND = (f"cpu:{CORES[i % len(CORES)]}" for i in range(2))
PIPELINE = BASE | {
    "workers": 2,
    "shares": None,
    "place": [f"gru={FIRST}", f"norm..head={SECOND}"],
    "micro_batches": 2,
}


def kinds(run, *wanted):
    return [event for event in run.report["events"] if event["kind"] in wanted]


def assert_identical(run, expected):
    """Bit for bit."""
    assert (run.out / "history.csv").read_bytes() == (expected.out / "history.csv").read_bytes()
    for group in ("weights", "optimizer_state"):
        ours, theirs = getattr(run, group), getattr(expected, group)
        assert ours.keys() == theirs.keys()
        assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    assert run.report["status"] == "finished"

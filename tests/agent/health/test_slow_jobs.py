"""With default settings a slow worker is reported and waited for, and a deadlock is ended."""

import json

from jobs import SECOND

PAUSE_SECONDS = 90
FIT = """
    import time
    place, seconds = sys.argv[1], int(sys.argv[2])

    def dawdle_in(here):
        if here == place and abreast.rank() == 1 and not os.path.exists(place + ".flag"):
            open(place + ".flag", "w").close()
            time.sleep(seconds)

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 64
        def __getitem__(self, index):
            if index == 47:
                dawdle_in("data")
            return torch.full((4,), index / 64), torch.zeros(1)

    class Net(nn.Linear):
        calls = 0
        def forward(self, x):
            self.calls += 1
            if self.calls == 5:
                dawdle_in("forward")
            return super().forward(x)

    abreast.fit(Net(4, 1), Data(), loss="mse_loss", optimizer="adam", batch_size=8, shuffle=False,
                out=place, **on(2))
"""
LOOP = """
    import subprocess, threading
    place, seconds = sys.argv[1], sys.argv[2]
    abreast.start(out=place, **on(2))

    def validate():
        subprocess.run(["sleep", seconds])

    def take_both(first, second, barrier):
        with first:
            barrier.wait()
            second.acquire()

    def deadlock():
        a, b, barrier = threading.Lock(), threading.Lock(), threading.Barrier(2)
        threading.Thread(target=take_both, args=(a, b, barrier)).start()
        take_both(b, a, barrier)

    model = nn.Linear(4, 2)
    loop = abreast.Loop(model, sgd(model))
    for epoch in loop.epochs(2):
        for a, b in loop.batches([routed()] * 3):
            loop.step(functional.mse_loss, a, b)
        if epoch == 0 and abreast.rank() == 1:
            validate() if place == "validation" else deadlock()
    loop.finish()
"""


def events(scripts, out):
    return json.loads((scripts.folder / out / "report.json").read_text())["events"]


def test_long_pauses_end_in_finished_jobs_and_a_deadlock_is_named(scripts):
    """The jobs run side by side, since they mostly sleep."""
    paused = {"data": FIT, "forward": FIT, "validation": LOOP}
    jobs = {place: scripts.start(text, place, PAUSE_SECONDS) for place, text in paused.items()}
    deadlocked = scripts.start(LOOP, "deadlock", 0)

    for place, job in jobs.items():
        job.finish(seconds=400)
        noted = events(scripts, place)
        assert not [event for event in noted if event["kind"] in {"fault", "restarted"}]
        report = next(event["message"] for event in noted if event["kind"] == "slow")
        assert ("in validate" if place == "validation" else "in dawdle_in") in report
        assert "C++ stack" in report

    deadlocked.finish(4)
    error = deadlocked.stderr.rpartition("error: ")[2]
    assert error.startswith(SECOND)
    assert "the worker is deadlocked" in error
    assert "in take_both" in deadlocked.stderr

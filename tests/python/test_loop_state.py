"""A loop that is killed and goes on is the unbroken one, and its workers cannot drift apart."""

import re
import signal

import pytest

from modules import on

STATEFUL = """
    import copy, random, numpy as np
    out = sys.argv[1]
    if out != "alone":
        abreast.start(out=out, checkpoint_every="3steps", **on(2))
    torch.manual_seed(0)

    class Average:
        def __init__(self, model):
            self.shadow = {name: x.detach().clone() for name, x in model.named_parameters()}
        def update(self, model):
            for name, x in model.named_parameters():
                self.shadow[name].data.lerp_(x.detach(), 0.3)

    class Rotating(torch.utils.data.Sampler):
        def __init__(self):
            self.order, self.own = np.arange(24), np.random.default_rng(1)
        def __iter__(self):
            self.own.shuffle(self.order)
            return iter(self.order.tolist())

    def run_epoch(loader, noise, dies_at):
        global steps
        seen = 0
        for i, (a, b) in enumerate(loop.shares(loader) if loop else loader):
            loss = functional.mse_loss(model(a + noise), b) * (1 + own.random())
            loop.backward(loss) if loop else loss.backward()
            if i % 2 == 1:
                optimizer.step()
                optimizer.zero_grad()
                swa.update_parameters(model)
                average.update(model)
            steps, seen = steps + 1, seen + len(a)
            if steps == dies_at and abreast.rank() == 1 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)
        return seen

    model, own = nn.Linear(4, 2), random.Random(1)
    optimizer = sgd(model)
    loop = None if out == "alone" else abreast.Loop(model, optimizer)
    swa, average = torch.optim.swa_utils.AveragedModel(model), Average(model)
    loader = DataLoader(TensorDataset(*routed()), 4, sampler=Rotating())
    steps, best, history = 0, None, []
    for epoch in loop.epochs(3) if loop else range(3):
        history.append(run_epoch(loader, torch.randn(4), 11 if out == "killed" else 0))
        best = best or copy.deepcopy(model.state_dict())
    if loop:
        loop.finish()
    state = [*model.parameters(), *swa.parameters(), *average.shadow.values(), *best.values()]
    print(steps, history, torch.cat([x.flatten() for x in state]).tolist(), sep="\\n")
"""


def test_all_of_a_scripts_state_comes_back(scripts):
    alone, killed = (scripts.start(STATEFUL, out) for out in ("alone", "killed"))
    expected, found = (list(map(eval, job.finish().splitlines()[:3])) for job in (alone, killed))
    assert "from the state of step 10" in killed.stderr
    assert found[:2] == expected[:2] == [18, [24, 24, 24]]
    assert found[2] == pytest.approx(expected[2], abs=1e-5)
    assert scripts.start(STATEFUL, "killed").finish().splitlines()[2] == str(found[2])


def test_what_comes_before_the_step_call_is_not_done_twice(scripts):
    job = scripts.start("""
        abreast.start(out="run", checkpoint_every="3steps", **on(2))
        model = nn.Linear(4, 2)
        loop, seen = abreast.Loop(model, sgd(model)), []
        for a, b in loop.batches([routed()] * 6):
            seen.append(len(seen))
            loop.step(functional.mse_loss, a, b)
            if loop.steps == 5 and abreast.rank() == 1 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)
        print(seen)
        """)
    assert job.finish().splitlines()[0] == str([*range(6)])
    assert re.search("from the state of step [45]", job.stderr)


ITERATORS = """
    import collections, itertools, pathlib
    out = sys.argv[1]
    if out != "alone":
        abreast.start(out=out, checkpoint_every="2steps", **on(1))
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = sgd(model)
    loop = None if out == "alone" else abreast.Loop(model, optimizer)
    data = itertools.cycle(DataLoader(TensorDataset(*routed()), 4, shuffle=True))
    counter, turns, rates = itertools.count(5, 2), itertools.cycle("abcde"), iter([0.1, 0.2, 0.3])
    seen, path, kinds, log = [], pathlib.Path("none"), None, open(f"{out}.log", "a")
    for epoch in loop.epochs(int(sys.argv[2])) if loop else range(3):
        optimizer.param_groups[0]["lr"] = next(rates) / 10
        sums, part = collections.defaultdict(lambda: 1), itertools.islice(data, 4)
        numbered = enumerate(loop.shares(part) if loop else part)
        for _, (a, b) in numbered:
            optimizer.zero_grad()
            loss = functional.mse_loss(model(a), b)
            loop.backward(loss) if loop else loss.backward()
            optimizer.step()
            seen.append((next(counter), next(turns), a[0, 0].item()))
            sums[len(seen)] += 1
            print(len(seen), file=log)
            if len(seen) == 2:
                path = pathlib.Path("second")
                kinds = [collections.defaultdict(list), collections.Counter("aab")]
                kinds.append(collections.OrderedDict(a=1))
            if len(seen) == 7 and loop and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)
    if loop:
        loop.finish()
    print(seen, repr(path), kinds, dict(sums), list(rates), round(model.bias.sum().item(), 4))
"""


def test_iterators_paths_and_kinds_of_dict_come_back(scripts):
    (killed := scripts.start(ITERATORS, "run", 2)).finish()
    assert "from the checkpoint of step 6" in killed.stderr
    longer, alone = (scripts.start(ITERATORS, out, 3).finish() for out in ("run", "alone"))
    assert longer.splitlines()[0] == alone.splitlines()[0]


def dying_loop(before, head, body):
    return f"""
        import copy
        model = nn.Linear(4, 2)
        loop = abreast.Loop(model, optimizer := sgd(model), checkpoint_every="2steps", **on(1))
        {before}
        for {head}:
            loop.backward(functional.mse_loss(model(a), b))
            {body}
            if loop.steps == 4 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), 9)
        """


SHARES = "loop.shares(DataLoader(TensorDataset(*routed()), 4))"


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        (dying_loop("best = None", f"a, b in {SHARES}", "best = copy.deepcopy(model)"), "best."),
        (
            dying_loop(
                "", f"i, (a, b) in enumerate(x for x in {SHARES})", "if i % 4: optimizer.step()"
            ),
            "i cannot be restored",
        ),
        (
            dying_loop("noise = (x for x in range(99))", f"a, b in {SHARES}", "next(noise)"),
            "noise cannot be restored",
        ),
    ],
    ids=["an object made later", "a counter out of reach", "a generator"],
)
def test_what_cannot_be_restored_stops_the_resume_by_name(scripts, script, complaint):
    (job := scripts.start(script, variables={"TMPDIR": str(scripts.folder)})).finish(2)
    assert re.search(f"error: {re.escape(complaint)}", job.stderr)
    assert "cannot be restored" in job.stderr


def drifting_loop(change):
    return f"""
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        loop = abreast.Loop(model, optimizer := sgd(model), **on(2))
        for a, b in loop.shares(DataLoader(TensorDataset(*routed()), 4)):
            optimizer.zero_grad()
            loop.backward(functional.mse_loss(model(a), b))
            optimizer.step()
            if loop.steps == 5 and abreast.rank() == 1:
                {change}
        print(*abreast.all_gather(model[1].bias[0].item()))
        print(*abreast.all_gather(hash("one seed for all") % 2**40))
        """


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("model[1].weight.data[0, 0] += 1e-3", "1.weight differs by 0.00"),
        ("optimizer.param_groups[0]['momentum'] = 0.5", "the momentum of parameter group 0 is 0.5"),
    ],
)
def test_a_planted_drift_is_named(scripts, change, complaint):
    (job := scripts.start(drifting_loop(change))).finish(6)
    assert "drifted apart by step 6" in job.stderr
    assert complaint in job.stderr


def test_rounding_is_mended_and_sets_have_one_order(scripts):
    job = scripts.start(drifting_loop("model[1].bias.data[0] *= 1 + 1e-6"))
    for line in job.finish().splitlines()[:2]:
        assert len(set(line.split())) == 1


def test_ctrl_c_with_no_folder_leaves_a_checkpoint_to_go_on_from(scripts):
    script = """
        import time
        model = nn.Linear(4, 2)
        loop = abreast.Loop(model, sgd(model), out=sys.argv[1] or None, **on(1))
        for epoch in loop.epochs(10**6):
            for a, b in loop.batches([routed()]):
                loop.step(functional.mse_loss, a, b)
            if sys.argv[1]:
                break
            time.sleep(0.01)
        """
    job = scripts.start(script, "", variables={"TMPDIR": str(scripts.folder)})
    job.await_line("epoch 2")
    job.signal_all(signal.SIGINT)
    job.finish(128 + signal.SIGINT)
    step, folder = re.search(r"the checkpoint of step (\d+) is kept in (\S+);", job.stderr).groups()
    (again := scripts.start(script, folder)).finish()
    assert f"going on from the checkpoint of step {step}" in again.stderr


@pytest.mark.parametrize(("ending", "status"), [("raise SystemExit(3)", 6), ("sys.exit(0)", 0)])
def test_a_run_has_finished_only_if_its_script_exits_cleanly(scripts, ending, status):
    scripts.start(f"""
        model = nn.Linear(4, 2)
        loop = abreast.Loop(model, sgd(model), out="run", **{on(2)})
        for a, b in loop.batches([routed()]):
            loop.step(functional.mse_loss, a, b)
        {ending}
        """).finish(status)
    report = (scripts.folder / "run" / "report.json").read_text()
    assert ('"status": "finished"' in report) == (status == 0)
    assert (scripts.folder / "run" / "model.safetensors").exists() == (status == 0)

"""With default settings, a fault costs a replica's job no more than the step that it strikes."""

import json

from scripts import Scripts

SET_UP = """
    import json, random, signal, numpy as np
    out, point, width, options = *sys.argv[1:3], int(sys.argv[3]), json.loads(sys.argv[4])
    options |= {"out": out, "shares": "3,2"}

    def reach(here, step):
        if (here, step, abreast.rank()) == (point, 40, 1) and not os.path.exists(out + ".died"):
            open(out + ".died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, width))
            self.calls = 0
        def forward(self, x):
            self.calls += self.training
            x = self.layers(x)[:, :2] * (1 + 1 / (1 + self.calls))
            reach("forward", self.calls)
            return x

    def show(*values):
        state = [*model.state_dict().values(), *(x["exp_avg"] for x in optimizer.state.values())]
        print(model.calls, [x.cpu().numpy().tobytes().hex()[:400] for x in state], *values)
"""
LOOP = """
    abreast.start(**options)
    torch.manual_seed(0)
    model, own = Net(), random.Random(1)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    loop = abreast.Loop(model, optimizer)
    average = torch.optim.swa_utils.AveragedModel(model)
    loader = DataLoader(TensorDataset(torch.randn(90, 4), torch.randn(90, 2)), 6, shuffle=True)
    step, seen, total, counts = 0, [], torch.zeros(()), np.zeros(3)
    for epoch in loop.epochs(4):
        for a, b in loop.batches(loader):
            step += 1
            seen.append(a.sum().item())
            counts[step % 3] += own.random()
            optimizer.zero_grad()
            loss = functional.mse_loss(model(a), b) * (1 + random.random())
            total += loss.item()
            reach("backward", step)
            loss.backward()
            optimizer.step()
            schedule.step()
            average.update_parameters(model)
            reach("end", step)
    loop.finish()
    show(step, seen, total, counts, schedule.get_last_lr(), average.module.layers[0].bias.tolist())
"""
FIT = """
    torch.manual_seed(0)
    model, x, y = Net(), torch.randn(90, 4), torch.randn(90, 2)
    optimizer = torch.optim.Adam(model.parameters())
    result = abreast.fit(model, x, y, loss="mse_loss", optimizer=optimizer, batch_size=6, epochs=4,
                         **options)
    show(open(out + "/history.csv", "rb").read())
"""


def run(scripts, body, point, width):
    """Returns what the script prints, and its report."""
    devices = json.dumps(scripts.runner.devices(2))
    printed = scripts.start(SET_UP + body, point, point, width, devices).finish(seconds=300)
    report = json.loads((scripts.folder / point / "report.json").read_text())
    return printed.splitlines()[0], report


def assert_loses_no_step(scripts, body, points, width):
    expected, undisturbed = run(scripts, body, "nowhere", width)
    for point in points:
        printed, report = run(scripts, body, point, width)
        (restart,) = (event for event in report["events"] if event["kind"] == "restarted")
        # A step may be over for one worker while the other is still in it.
        assert restart["step"] in ({39, 40} if point == "end" else {39}), report["events"]
        assert printed == expected
        assert [x["samples"] for x in report["devices"]] == [
            x["samples"] for x in undisturbed["devices"]
        ]


def test_a_loop_goes_on_with_all_that_its_script_holds(scripts):
    assert_loses_no_step(scripts, LOOP, ["forward", "backward", "end"], width=8)


def test_a_loop_whose_weights_are_too_large_to_copy_at_each_step(scripts):
    assert_loses_no_step(scripts, LOOP, ["backward", "end"], width=1024)


def test_a_loop_on_gpus(gpus):
    assert_loses_no_step(Scripts(gpus), LOOP, ["backward"], width=8)


def test_fit_goes_on_with_all_that_its_module_holds(anywhere):
    assert_loses_no_step(Scripts(anywhere), FIT, ["forward"], width=1024)

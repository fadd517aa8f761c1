"""What a script can do alone, it can do in a loop's workers, and it leaves the same files."""

import pytest
import torch

import abreast
from modules import assert_same_state, on

FILES = """
    import csv, json, logging, pathlib, shutil, tempfile
    if sys.argv[1] != "alone":
        abreast.start(**on(3, [0, 1, 1]))
    os.chdir(sys.argv[1])
    os.mkdir("results")
    logging.basicConfig(filename="results/log.txt", level=logging.INFO, format="%(message)s")
    table = open("results/table.csv", "w")
    model = seeded(nn.Linear, 4, 2)
    optimizer = sgd(model)
    loop = abreast.Loop(model, optimizer) if sys.argv[1] != "alone" else None
    for epoch in range(3):
        for a, b in loop.shares([routed()]) if loop else [routed()]:
            (loop.backward if loop else torch.Tensor.backward)(functional.mse_loss(model(a), b))
            logging.info("a step of epoch %d", epoch)
        print(epoch, file=table)
        is_new = not os.path.exists("results/history.csv")
        with open("results/history.csv", "a") as history:
            history.write("epoch\\n" * is_new + f"{epoch}\\n")
        torch.save({"epoch": epoch}, "results/next.pt")
        os.replace("results/next.pt", f"results/{epoch}.pt")
        assert torch.load(f"results/{epoch}.pt") == {"epoch": epoch}
        if epoch > 0:
            os.remove(f"results/{epoch - 1}.pt")
        pathlib.Path("results/note.json").write_text(json.dumps(epoch))
        assert json.load(open("results/note.json")) == epoch
        with tempfile.TemporaryDirectory() as folder:
            pathlib.Path(folder, "scratch").write_text("mine")
            shutil.copyfile(pathlib.Path(folder, "scratch"), "results/copied")
    batches = [torch.arange(6), torch.arange(6, 13), torch.arange(13, 15)]
    validate = lambda: loop.shares(batches, training=False) if loop else batches
    assert len(validate()) == 3
    with open("results/predictions.csv", "w", newline="") as file, open("losses", "w") as losses:
        rows = csv.writer(file)
        rows.writerow(["sample", "class"])
        for number, batch in enumerate(validate()):
            logging.info("a batch of validation")
            print("loss", batch.sum().item(), file=losses)
            rows.writerow(["a batch begins"])
            rows.writerows([x, x % 2] for x in batch.tolist())
            rows.writerow(["it ends"])
            with open("results/constant.txt", "a") as constant:
                constant.write("1\\n" * len(batch))
            if 12 in batch:
                with open("results/rare.txt", "a") as rare:
                    rare.write("12")
        rows.writerow(["the end"])
    assert pathlib.Path("results/constant.txt").read_text() == "1\\n" * 15
    for batch in validate():
        print(*batch.tolist(), sep="\\n", file=table)
        break
    pathlib.Path(f"rank-{abreast.rank()}").write_text("its own")
    if loop:
        assert (len(loop.shares(batches)), len(loop.batches(batches))) == (3, 3)
        assert loop.shares(iter(batches))
        held = validate()
        next(held)
        loop.finish()
    torch.jit.script(nn.BatchNorm1d(2))
    print("the end", file=table, flush=True)
"""


def test_the_files_are_those_of_one_process(scripts):
    found = []
    for name in ("alone", "together"):
        (folder := scripts.folder / name).mkdir()
        scripts.start(FILES, name).finish()
        found.append({file.name: file.read_bytes() for file in (folder / "results").iterdir()})
    assert found[1] == found[0]
    assert sorted(file.name for file in folder.glob("rank-*")) == ["rank-0", "rank-1", "rank-2"]


def test_a_log_goes_on_when_the_first_worker_is_left_idle(scripts):
    scripts.start(f"""
        abreast.start(devices={on(2)["devices"]}, place={{"*": "{on(2)["devices"][1]}"}})
        log = open("log.txt", "w", buffering=1)
        print("before", file=log)
        model = nn.Linear(4, 2)
        loop = abreast.Loop(model, sgd(model))
        for a, b in loop.batches([routed()] * 2):
            loop.step(functional.mse_loss, a, b)
            print("step", loop.steps, "of", abreast.size(), file=log)
        """).finish()
    assert (scripts.folder / "log.txt").read_text() == "before\nstep 1 of 1\nstep 2 of 1\n"


def test_children_gathers_nan_and_an_endless_sampler(scripts):
    script = """
        import copy, io, itertools, multiprocessing, subprocess
        together = sys.argv[1] == "together"
        if together:
            abreast.start(**on(2))
        x, y = routed()
        y[7] = torch.nan
        model = seeded(nn.GRU, 4, 2)
        optimizer = sgd(model)
        loop = abreast.Loop(model, optimizer) if together else None
        gather = (lambda x: torch.cat(abreast.all_gather(x))) if loop else (lambda x: x)
        sizes = itertools.cycle([range(0, 6), range(6, 12), range(12, 23), range(23, 24)])
        loader = DataLoader(TensorDataset(x, y), batch_sampler=map(list, sizes))
        for step, (a, b) in enumerate(loop.shares(loader) if loop else loader):
            optimizer.zero_grad()
            outputs = gather(model(a[None])[0][0])
            labels = gather(b.requires_grad_())
            loss = (outputs @ outputs.T - labels @ labels.T).square().mean()
            value = loop.backward(loss) if loop else (loss.backward(), loss.item())[1]
            if value == value:
                optimizer.step()
            if step == 7:
                break
        sleeper = subprocess.Popen(["sleep", "60"])
        sleeper.terminate()
        assert sleeper.wait(20) == -15
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(abs, [-1]) == [1]
        torch.save(model, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        torch.save(loaded.state_dict(), sys.argv[1])
        """
    for job in [scripts.start(script, name) for name in ("together", "alone")]:
        job.finish()
    assert_same_state(*(torch.load(scripts.folder / name) for name in ("together", "alone")))


def test_a_step_on_a_loss_that_is_not_finite_is_still_an_error(scripts):
    job = scripts.start("""
        model = nn.Linear(4, 2)
        loop = abreast.Loop(model, optimizer := sgd(model), **on(2))
        for a, b in loop.shares([routed()] * 3):
            loop.backward(functional.mse_loss(model(a), b) / (loop.steps != 2))
            optimizer.step()
        """)
    job.finish(5)
    assert "weight is not finite after step 2" in job.stderr


def test_a_split_model_has_its_whole_state_dict(scripts):
    first, second = on(2)["devices"]
    job = scripts.start(f"""
        import copy
        abreast.start(devices={[first, second]}, place={{"0": "{first}", "1..2": "{second}"}})
        model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 2))
        loop = abreast.Loop(model, sgd(model))
        for a, b in loop.batches([routed()]):
            loop.step(functional.mse_loss, a, b)
        torch.save(model.state_dict(), "during")
        try:
            copy.deepcopy(model)
        except abreast.UserCodeError as error:
            print(error.message)
        loop.finish()
        torch.save(copy.deepcopy(model).state_dict(), "after")
        """)
    assert "the model is split" in job.finish()
    assert_same_state(*(torch.load(scripts.folder / name) for name in ("during", "after")))


def test_endless_data_in_fit_is_cut_or_refused():
    def batches():
        batch = torch.ones(4, 2), torch.ones(4, 1)
        while True:
            yield batch

    model, options = torch.nn.Linear(2, 1), {"loss": "mse_loss", **on(1)}
    report = abreast.fit(
        model, batches, steps=5, validation_data=batches, validation_steps=2, **options
    )
    assert (report["steps"], "val_loss" in report["history"][0]) == (5, True)
    with pytest.raises(abreast.InputError, match=r"(?s)may never end.*steps_per_epoch="):
        abreast.fit(model, batches, **options)


def test_the_step_call_follows_rebound_data_and_a_swapped_average(scripts):
    script = """
        is_alone = sys.argv[1] == "alone"
        model, (x, y) = seeded(nn.Linear, 4, 2), routed()
        optimizer = sgd(model)
        loop = None if is_alone else abreast.Loop(model, optimizer, **on(2))
        for a, b in [(x, y)] * 3 if is_alone else loop.batches([(x, y)] * 3):
            if is_alone:
                optimizer.zero_grad()
                functional.mse_loss(model(a), b).backward()
                optimizer.step()
            else:
                loop.step(functional.mse_loss, a, b)
            held, model.weight.data = model.weight.data, torch.zeros(2, 4)
            assert torch.equal((model if is_alone else loop.predict)(x)[0], model.bias)
            model.weight.data = held.clamp(-0.2, 0.2)
        if loop:
            loop.finish()
        torch.save(model.state_dict(), sys.argv[1])
        """
    for job in [scripts.start(script, name) for name in ("together", "alone")]:
        job.finish()
    assert_same_state(*(torch.load(scripts.folder / name) for name in ("together", "alone")))

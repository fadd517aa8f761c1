"""abreast.fit() on Keras models with a step, a schedule or a metric of their own."""

from pathlib import Path

import keras
import pytest
import torch
from keras import layers, ops

import abreast
from harness import assert_close, random
from keras_reference import assert_same, to_numpy, twins
from modules import on
from scripts import Scripts

X, Y = random(50, 3), random(50, 2, seed=1)
OPTIONS = {"batch_size": 16, "epochs": 2, "shuffle": False, "verbose": 0}


def assert_trains_as_in_keras(make, *data, ours=None, **options):
    mine, theirs = twins(make)
    callbacks = options.pop("callbacks", list)
    options = OPTIONS | options
    result = abreast.fit(mine, *data, callbacks=callbacks(), **options, **(ours or on(2)))
    expected = theirs.fit(*data, callbacks=callbacks(), **options).history
    expected.pop("learning_rate", None)
    assert result.history == {name: pytest.approx(x, 1e-4) for name, x in expected.items()}
    assert_same(mine, theirs)
    return mine, theirs


def compiled(optimizer="sgd", kind=keras.Model, **more):
    x = keras.Input((3,))
    model = kind(x, layers.Dense(2)(layers.BatchNormalization()(layers.Dense(8, "tanh")(x))))
    model.compile(optimizer, "mse", **more)
    return model


class Sharpness(keras.Model):
    """Two backward passes a step, and a change to the weights between them."""

    def train_step(self, data):
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)

        def gradients():
            self.zero_grad()
            output = self(x, training=True)
            loss = self.compute_loss(x, y, output, weights) + output.std()
            loss.backward()
            return loss, output, [v.value.grad.clone() for v in self.trainable_weights]

        loss, output, first = gradients()
        scale = 0.05 / torch.cat([g.flatten() for g in first]).norm()
        for variable, gradient in zip(self.trainable_weights, first, strict=True):
            variable.assign_add(scale * gradient)
        second = gradients()[2]
        with torch.no_grad():
            for variable, gradient in zip(self.trainable_weights, first, strict=True):
                variable.assign_sub(scale * gradient)
            self.optimizer.apply(second, self.trainable_weights)
        self.metrics[0].update_state(loss)
        return self.compute_metrics(x, y, output)


def sharp():
    optimizer = keras.optimizers.SGD(0.05, 0.9, use_ema=True, ema_momentum=0.5)
    return compiled(optimizer, Sharpness, metrics=["mae"])


def test_an_own_train_step_with_validation_weights_and_callbacks():
    def callbacks():
        return [keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / (1 + epoch))]

    options = {"validation_data": (X[:21], Y[:21]), "sample_weight": 1 + X[:, 0] ** 2}
    # The last batch has two samples, so one of the three workers has none.
    ours, theirs = assert_trains_as_in_keras(
        sharp, X, Y, ours=on(3), callbacks=callbacks, **options
    )
    for mine, other in zip(ours.optimizer.variables, theirs.optimizer.variables, strict=True):
        assert_close(to_numpy(mine.value), to_numpy(other.value), other.path)
    scores = abreast.evaluate(ours, X, Y, batch_size=16, **on(2))
    assert scores == pytest.approx(theirs.evaluate(X, Y, 16, verbose=0, return_dict=True), 1e-4)


def test_an_own_train_step_resumes_within_an_epoch(tmp_path):
    def fresh():
        return twins(lambda: compiled(keras.optimizers.Adam(0.01), Sharpness))[0]

    options = {"batch_size": 8, "verbose": 0, **on(2)}
    abreast.fit(fresh(), X, Y, steps=3, out=tmp_path, **options)
    result = abreast.fit(resumed := fresh(), X, Y, steps=9, out=tmp_path, **options)
    expected = abreast.fit(whole := fresh(), X, Y, steps=9, **options)
    assert result.history["loss"][-2:] == pytest.approx(expected.history["loss"], 1e-5)
    assert_same(resumed, whole)


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.maker = keras.Sequential([keras.Input((3,)), layers.Dense(5, "tanh"), layers.Dense(2)])
        self.judge = keras.Sequential([keras.Input((2,)), layers.Dense(4, "tanh"), layers.Dense(1)])
        self.trackers = [keras.metrics.Mean("d_loss"), keras.metrics.Mean("g_loss")]
        self.built = True
        self.compile()
        self.descents = [keras.optimizers.SGD(0.2, 0.5), keras.optimizers.RMSprop(0.01)]

    def train_step(self, data):
        noise, real = data

        def losses():
            yield (
                ops.softplus(self.judge(self.maker(noise))) + ops.softplus(-self.judge(real))
            ).mean()
            yield ops.softplus(-self.judge(self.maker(noise))).mean()

        parts = self.judge, self.maker
        for loss, part, descent, tracker in zip(
            losses(), parts, self.descents, self.trackers, strict=True
        ):
            self.zero_grad()
            loss.backward()
            with torch.no_grad():
                descent.apply(
                    [x.value.grad for x in part.trainable_weights], part.trainable_weights
                )
            tracker.update_state(loss)
        return {tracker.name: tracker.result() for tracker in self.trackers}


def test_a_step_with_two_optimizers_and_no_call():
    assert_trains_as_in_keras(Gan, X, Y)


@pytest.mark.parametrize("option", [{"clipnorm": 0.1}, {"loss": keras.losses.Huber()}])
def test_options_for_the_engines_own_step_are_refused(option):
    with pytest.raises(abreast.InputError, match="takes its own steps"):
        abreast.fit(sharp(), X, Y, **option, **on(1))


class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        step = ops.cast(step, "float32")
        return 0.1 * ops.minimum(ops.rsqrt(step), step / 8)


class Worst(keras.metrics.Metric):
    """Neither of its variables is a sum."""

    def __init__(self, name="worst"):
        super().__init__(name=name)
        self.largest = self.add_variable((2,), "zeros")
        self.smoothed = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        errors = ops.abs(y_true - y_pred) * (1 if sample_weight is None else sample_weight[:, None])
        self.largest.assign(ops.maximum(self.largest, ops.max(errors, 0)))
        self.smoothed.assign(0.5 * self.smoothed + ops.median(errors))

    def result(self):
        return ops.sum(self.largest) + self.smoothed


@pytest.mark.parametrize("plan", [on(3), on(2) | {"micro_batches": 2}], ids=["replicas", "parts"])
def test_an_own_schedule_and_metrics_with_a_state(plan):
    def make():
        metrics = {"metrics": ["mae", Worst()], "weighted_metrics": [Worst("weighed")]}
        return compiled(keras.optimizers.SGD(WarmUp()), **metrics)

    options = {"validation_split": 0.3, "sample_weight": 1 + X[:, 0] ** 2}
    assert_trains_as_in_keras(make, X, Y, ours=plan, **options)


def test_validation_may_be_of_the_averaged_weights():
    def make():
        return compiled(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.8))

    options = {"validation_split": 0.5, "callbacks": lambda: [keras.callbacks.SwapEMAWeights()]}
    assert_trains_as_in_keras(make, X, Y, **options)


def test_a_metric_that_keeps_a_list_is_refused():
    class Listing(Worst):
        def __init__(self):
            super().__init__()
            self.seen = []

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.seen.append(float(y_pred.sum()))

    with pytest.raises(abreast.InputError, match=r"in worst\.seen"):
        abreast.fit(compiled(metrics=[Listing()]), X, Y, **on(2))


def test_an_epoch_may_be_any_number_of_steps():
    x, y = X[:48], Y[:48]
    held_out = {"validation_data": (X, Y), "validation_steps": 2}
    assert_trains_as_in_keras(compiled, x, y, batch_size=8, steps_per_epoch=2, epochs=4, **held_out)

    by_epochs, by_steps = twins(compiled)  # The second epoch has the data's short last batch.
    result = abreast.fit(by_epochs, X, Y, batch_size=16, steps_per_epoch=3, epochs=3, **on(2))
    abreast.fit(by_steps, X, Y, batch_size=16, steps=9, **on(2))
    assert len(result.epoch) == 3
    assert_same(by_epochs, by_steps)


def test_own_code_on_gpus_and_through_a_killed_worker(gpus):
    scripts = Scripts(gpus)
    script = f"""
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        os.environ["KERAS_BACKEND"] = "torch"
        torch.backends.cudnn.allow_tf32 = False
        from test_keras_code import *

        class Dies(Sharpness):
            def train_step(self, data):
                is_due = int(self.optimizer.iterations) == 5 and not os.path.exists("died")
                if is_due and abreast.rank() == 1:
                    Path("died").touch()
                    os.kill(os.getpid(), 9)
                return super().train_step(data)

        ours = {scripts.uneven()} | {{"checkpoint_every": "2steps"}}
        for make in (
            lambda: compiled(keras.optimizers.SGD(0.05, 0.9), Dies),
            lambda: compiled(keras.optimizers.SGD(WarmUp()), metrics=[Worst()]),
        ):
            assert_trains_as_in_keras(make, X, Y, ours=ours)
    """
    scripts.start(script).finish()
    assert (gpus.folder / "died").exists()


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: compiled(metrics=[Worst()]), "'worst' keeps a state of its own"),
        (lambda: compiled(keras.optimizers.ScheduleFreeAdamW()), "updates differently on JAX"),
        (sharp, "its own train_step"),
    ],
)
def test_what_needs_the_torch_back_end_says_so(monkeypatch, make, complaint):
    model = make()
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(abreast.InputError, match=f"(?s){complaint}.*KERAS_BACKEND=torch"):
        abreast.fit(model, X, Y, **on(1))

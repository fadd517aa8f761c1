"""abreast.fit() and its kin on Keras models, against Keras' own."""

import csv
import sys
import types

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops

import abreast
from harness import assert_close, classes, random
from keras_reference import assert_same, sequential, to_numpy, twins
from modules import on


def assert_same_history(report, history):
    for name, values in history.history.items():
        assert [epoch[name] for epoch in report["history"]] == pytest.approx(values, 1e-4), name


def small():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(8, "tanh"), layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse", metrics=["mae"])
    return model


def test_built_in_layers_twice_and_then_in_keras(tmp_path):
    ours, theirs = twins(small)
    x, y = random(50, 3), random(50, 2, seed=1)
    options = {"batch_size": 16, "shuffle": False, "validation_data": (x[:9], y[:9])}
    for _ in range(2):
        report = abreast.fit(ours, x, y, **options, **on(2))
        assert_same_history(report, theirs.fit(x, y, verbose=0, **options))
    for model in (ours, theirs):  # with the momentum that came back
        model.fit(x, y, verbose=0, **options)
    assert_same(ours, theirs)
    assert abreast.device_of(ours.layers[0]) == ",".join(dict.fromkeys(on(2)["devices"]))
    expected = theirs.evaluate(x, y, verbose=0, return_dict=True)
    assert abreast.evaluate(ours, x, y, **on(2)) == pytest.approx(expected, 1e-4)
    assert_close(abreast.predict(ours, x, **on(2)), to_numpy(theirs(x)))
    assert abreast.plan(ours, x, y, **on(2, None))["batch_size"] == 32


def test_running_a_script_again_goes_on(tmp_path):
    x, y = random(32, 3), random(32, 2)
    whole, first = twins(small)
    abreast.fit(whole, x, y, epochs=2, **on(1))
    abreast.fit(first, x, y, epochs=1, out=tmp_path, **on(1))
    for _ in range(2):  # the second finds it finished
        again = twins(small)[0]
        assert abreast.fit(again, x, y, epochs=2, out=tmp_path, **on(1))["steps"] == 2
        assert_same(again, whole)


def test_custom_layers_losses_and_metrics(tmp_path):
    class Block(layers.Layer):
        def __init__(self, units, **options):
            super().__init__(**options)
            self.units = units
            self.supports_masking = True
            self.inner = layers.Dense(units, kernel_regularizer="l2")

        def build(self, shape):
            self.inner.build(shape)
            self.gain = self.add_weight(shape=(self.units,), initializer="ones")

        def call(self, x, other=None, scale=1.0):
            y = ops.tanh(self.inner(x)) * self.gain * scale
            self.add_loss(0.1 * ops.mean(ops.square(y)))
            return y if other is None else y + other

    class Normed(layers.Layer):
        def build(self, shape):
            self.norm = layers.BatchNormalization(momentum=0.5)
            self.norm.build(shape)

        def call(self, x, training=False):
            return self.norm(x, training=training)

    class Quartic(keras.losses.Loss):
        def call(self, y_true, y_pred):
            return ops.mean((y_true - y_pred) ** 4, axis=-1)

    def worst(y_true, y_pred):
        return ops.max(ops.abs(y_true - y_pred), axis=-1)

    def make():
        tokens = keras.Input((5,), dtype="int32", name="tokens")
        x = Block(4)(layers.Embedding(9, 4, mask_zero=True)(tokens))
        x = layers.GRU(6)(Block(4)(x, other=x, scale=0.5))
        x = layers.Lambda(lambda x: ops.sin(x), output_shape=(6,))(Normed()(x))
        model = keras.Model(tokens, layers.Dense(2, lambda_free)(x))
        model.compile(keras.optimizers.SGD(0.02, momentum=0.5), Quartic(), metrics=[worst])
        return model

    def lambda_free(x):
        return 2 * ops.tanh(x)

    ours, theirs = twins(make)
    x, y, weights = classes(9, 33, 5), random(33, 2), np.abs(random(33))
    options = {"batch_size": 16, "epochs": 2, "shuffle": False, "sample_weight": weights}
    report = abreast.fit(ours, x, y, out=tmp_path, **options, **on(2))
    assert_same_history(report, theirs.fit(x, y, verbose=0, **options))
    assert_same(ours, theirs)
    for mine, other in zip(ours.optimizer.variables, theirs.optimizer.variables, strict=True):
        assert_close(
            to_numpy(mine.value), to_numpy(other.value), other.path, tolerance=1e-3, floor=1e-3
        )


def test_a_subclassed_model_on_a_py_dataset():
    class Net(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.stack = [layers.Dense(5, "tanh"), layers.Dense(2)]

        def call(self, x):
            return self.stack[1](self.stack[0](x))

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return random(9 - index, 3, seed=index), random(9 - index, 2)

    def make():
        (model := Net())(random(1, 3))
        return model

    ours, theirs = twins(make)
    loss = lambda y_true, y_pred: ops.mean(ops.abs(y_true - y_pred), axis=-1)  # noqa: E731
    abreast.fit(
        ours,
        Batches(),
        loss=loss,
        optimizer=keras.optimizers.SGD(0.1),
        epochs=2,
        shuffle=False,
        **on(2),
    )
    theirs.compile(keras.optimizers.SGD(0.1), loss)
    theirs.fit(Batches(), epochs=2, shuffle=False, verbose=0)
    assert_same(ours, theirs)


def test_callbacks_run_once_and_as_in_keras():
    class Record(keras.callbacks.Callback):
        def __init__(self):
            self.calls = []

        def on_train_begin(self, logs=None):
            self.calls.append(("begin", self.params["steps"], self.params["epochs"]))

        def on_epoch_begin(self, epoch, logs=None):
            self.calls.append(("epoch", epoch))

        def on_train_batch_begin(self, batch, logs=None):
            self.calls.append(("batch", batch))

        def on_train_batch_end(self, batch, logs=None):
            self.model.stop_training = ("epoch", 2) in self.calls and batch == 1

        def on_epoch_end(self, epoch, logs=None):
            weight = float(to_numpy(self.model.weights[0].value).sum())
            self.calls.append((epoch, round(logs["loss"], 3), round(weight, 3)))

        def on_train_end(self, logs=None):
            self.calls.append("end")

    ours, theirs = twins(small)
    x, y = random(48, 3), random(48, 2)
    mine, other = (
        [Record(), keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))]
        for _ in range(2)
    )
    options = {"batch_size": 16, "epochs": 5, "shuffle": False}
    assert abreast.fit(ours, x, y, callbacks=mine, **options, **on(2))["steps"] == 8
    theirs.fit(x, y, callbacks=other, verbose=0, **options)
    assert mine[0].calls == other[0].calls
    assert_same(ours, theirs)


def test_a_callback_that_fails():
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        abreast.fit(small(), random(8, 3), random(8, 2), epochs=2, callbacks=[callback], **on(1))


def test_code_that_calls_tensorflow_is_refused_by_name(monkeypatch):
    tf = types.ModuleType("tensorflow")
    tf.square = ops.square
    monkeypatch.delitem(sys.modules, "tensorflow", raising=False)

    class Squares(layers.Layer):
        def call(self, x):
            return tf.square(x)

    class Taped(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape():
                pass

    x = random(8, 3)
    with pytest.raises(
        abreast.InputError, match=r"(?s)'squares' \(Squares\) calls TensorFlow.*keras\.ops"
    ):
        abreast.fit(sequential((3,), layers.Dense(3), Squares(name="squares")), x, x, loss="mse")
    with pytest.raises(abreast.InputError, match=r"Taped\.train_step calls TensorFlow"):
        abreast.fit(Taped([keras.Input((3,)), layers.Dense(3)]), x, x, loss="mse")
    with pytest.raises(abreast.InputError, match="GradientTape"):
        abreast.Loop(small(), keras.optimizers.SGD())


def test_the_arguments_and_the_history_of_keras_own_fit(tmp_path, capfd):
    ours, theirs = twins(small)
    x, y = random(50, 3), random(50, 2, seed=1)
    seen = []
    log = keras.callbacks.LambdaCallback(seen_epoch := lambda n, _: seen.append(n), seen_epoch)
    options = {"batch_size": 16, "shuffle": False, "validation_data": (x[:9], y[:9]), "verbose": 0}
    options |= {"epochs": 7, "initial_epoch": 2, "validation_freq": 2, "callbacks": [log]}
    result = abreast.fit(ours, x, y, out=tmp_path, **options, **on(2))
    assert capfd.readouterr() == ("", "")
    expected = theirs.fit(x, y, **options)
    assert result.history == {x: pytest.approx(y, 1e-4) for x, y in expected.history.items()}
    assert result.epoch == expected.epoch
    assert seen[:10] == seen[10:]
    rows = list(csv.DictReader((tmp_path / "history.csv").read_text().splitlines()))
    assert [(x["epoch"], bool(x["val_mae"])) for x in rows[:2]] == [("3", False), ("4", True)]


class Samples(torch.utils.data.IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


@pytest.mark.parametrize("form", ["frame", "parquet", "datasets", "stream", "iterable"])
def test_other_forms_of_data_train_as_arrays_do(tmp_path, form):
    datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")

    def classifier():
        model = sequential((3,), layers.Dense(4, "softmax"))
        model.compile("sgd", "sparse_categorical_crossentropy")
        return model

    ours, theirs = twins(classifier)
    x, y = random(50, 3), classes(4, 50).astype("int64")
    x[:, 2] = x[:, 2] > 0
    frame = pandas.DataFrame({"a": x[:, 0], "kind": y, "b, c": x[:, 1], "d": x[:, 2] > 0})
    frame.to_parquet(tmp_path / "rows.parquet")
    table = datasets.Dataset.from_dict({"x": x, "kind": y})
    data = {
        "frame": {"data": frame, "label": "kind"},
        "parquet": {"data": tmp_path / "rows.parquet", "label": "kind"},
        "datasets": {"x": table, "label": "kind"},
        "stream": {"x": table.to_iterable_dataset(), "label": "kind"},
        "iterable": {"x": Samples(x, y)},
    }[form]
    abreast.fit(ours, **data, batch_size=16, epochs=2, shuffle=False, **on(2))
    theirs.fit(x, y, batch_size=16, epochs=2, shuffle=False, verbose=0)
    assert_same(ours, theirs)


def test_an_iterable_dataset_must_say_whether_it_yields_batches():
    with pytest.raises(abreast.InputError, match="samples or batches"):
        abreast.fit(small(), Samples(random(4, 3), random(4, 2)))


def test_a_data_set_from_the_users_own_package_called_datasets():
    kind = type("Own", (torch.utils.data.TensorDataset,), {"__module__": "datasets.own"})
    ours, theirs = twins(small)
    x, y = random(20, 3), random(20, 2, seed=1)
    abreast.fit(ours, kind(torch.tensor(x), torch.tensor(y)), shuffle=False, **on(2))
    theirs.fit(x, y, shuffle=False, verbose=0)
    assert_same(ours, theirs)

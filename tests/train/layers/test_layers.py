"""Each layer's outputs and gradients, against Keras'."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from harness import assert_all_close, assert_close, classes, random
from keras_reference import BATCH, assert_same_gradients, randomize, sequential, to_numpy

ACTIVATIONS = (
    "elu exponential gelu hard_sigmoid hard_silu leaky_relu linear log_softmax mish relu relu6 "
    "selu sigmoid silu softmax softplus softsign tanh celu hard_shrink hard_tanh log_sigmoid "
    "soft_shrink squareplus tanh_shrink"
).split()


def activations(x):
    return layers.Concatenate()([layers.Activation(name)(x) for name in ACTIVATIONS])


def gru_stack(x):
    x = layers.GRU(13, return_sequences=True)(x)
    x = layers.GRU(17, return_sequences=True, use_bias=False, trainable=False)(x)
    return layers.GRU(5)(x)


def shared(x):
    dense, norm = layers.Dense(7, "tanh"), layers.BatchNormalization()
    return norm(dense(layers.Dense(7, "tanh")(norm(dense(x)))))


def side_by_side(*makers):
    return lambda x: layers.Concatenate()([layers.Flatten()(make()(x)) for make in makers])


def gru(**options):
    return lambda: layers.GRU(13, **options)


def norm(**options):
    return lambda: layers.BatchNormalization(**options)


def joined(outputs):
    return layers.Concatenate()([layers.Flatten()(y) for y in keras.tree.flatten(outputs)])


def shaped(x, *shape):
    return layers.Reshape(shape)(layers.Dense(int(np.prod(shape)), "tanh")(layers.Flatten()(x)))


def on(shape, make):
    """`make` lists layers, which all get one input of this shape."""

    def build(x):
        x = shaped(x, *shape)
        return joined([layer(x) for layer in make()])

    return build


def masked(x, seed=0):
    """With padding here and there. It takes the mask from the model's input."""
    source = x._keras_history.operation.input
    keep = ops.cast(source[:, :, seed : seed + 1] > -0.5, "float32")
    return layers.Masking()(x * keep)


def recurrent(x, mask=lambda x: x):
    x = mask(x)
    sequence, h, c = layers.LSTM(4, return_sequences=True, return_state=True)(x)
    both = layers.Bidirectional(layers.LSTM(4, return_state=True), merge_mode="mul")(x)
    kinds = [
        layers.SimpleRNN(13, return_sequences=True, go_backwards=True),
        layers.LSTM(13, "relu", use_bias=False),
        layers.GRU(3, return_sequences=True, zero_output_for_mask=True),
        layers.Bidirectional(layers.GRU(3, return_sequences=True)),
        layers.Bidirectional(layers.SimpleRNN(3), merge_mode="ave"),
    ]
    given = [layers.LSTM(4)(x, initial_state=[h, c]), layers.GRU(4)(x, initial_state=h)]
    return joined([sequence, both, given, [layer(x) for layer in kinds]])


def attention(x):
    make, other = layers.MultiHeadAttention, shaped(x, 4, 3)
    image = shaped(x, 2, 3, 4)
    return joined(
        [
            make(2, 3)(x, x, use_causal_mask=True),
            make(3, 2, 5, use_bias=False, output_shape=(2, 3))(x, other, shaped(x, 4, 2)),
            make(2, 3)(query=x, value=other, return_attention_scores=True),
            make(2, 3)(x, other, attention_mask=x[:, :, :4] > -0.8),
            make(2, 2)(image, image),
        ]
    )


def masks(x):
    a, b = masked(x), masked(x, 1)
    merged = [kind()([a, layers.Dense(7)(b)]) for kind in (layers.Add, layers.Multiply)]
    merged += [layers.Maximum()([a, layers.Dense(7)(b)]), layers.Concatenate(axis=1)([a, b])]
    merged += [layers.Concatenate()([a, b]), layers.Add()([a, x])]
    merged += [layers.BatchNormalization()(a), layers.TimeDistributed(layers.Dense(2))(a)]
    # On tensors of its own, because Keras takes the masks off those that it attends to.
    merged += [layers.MultiHeadAttention(2, 3, dropout=1e-9)(masked(x), masked(x, 1))]
    pooled = layers.GlobalAveragePooling1D()(layers.Concatenate(axis=1)([a, x]))
    return joined([pooled, [layers.GRU(2, return_sequences=True)(y) for y in merged]])


def merges(x):
    y = layers.Dense(7)(x)
    kinds = [layers.Average, layers.Maximum, layers.Minimum, layers.Multiply, layers.Subtract]
    dots = [layers.Dot(2)([x, y]), layers.Dot((1, 2), normalize=True)([x, shaped(x, 3, 5)])]
    return joined([dots, layers.Dot(1)([shaped(x, 4), shaped(x, 4)]), [k()([x, y]) for k in kinds]])


def operations(x):
    y = layers.Dense(7)(x)
    positive = ops.square(y) + 1
    return joined(
        [
            (2 - x * y / 3) ** 2 + ops.convert_to_tensor(np.arange(7, dtype="float32")) - abs(-y),
            [f(positive) for f in (ops.sqrt, ops.log, ops.rsqrt, ops.sin, ops.tanh, ops.sigmoid)],
            [ops.where(x > y, x, 0.5), ops.maximum(x, 0.1), ops.clip(y, -0.2, 0.3), ops.gelu(y)],
            [x[:, 1:, ::2], y[:, -1], y[..., None, 2], ops.softmax(y, 1), ops.exp(x)],
            [ops.mean(y, 1, keepdims=True), ops.sum(y, (1, 2), True), ops.max(y, -1)],
            [ops.stack([x, y], 2), ops.concatenate([x, y], 1), ops.reshape(y, (-1, 7, 5))],
            [x @ ops.transpose(y, (0, 2, 1)), ops.squeeze(ops.expand_dims(y, -1), 3)],
        ]
    )


def inner_model():
    parts = [layers.Conv1D(2, 2), layers.LayerNormalization(), layers.Flatten()]
    return keras.Sequential([keras.Input((3, 4)), *parts])


FIRST = {"data_format": "channels_first"}

# Each takes samples of shape (5, 7). Variants share a run, and keep their own weights.
CASES = {
    "Dense": side_by_side(
        lambda: layers.Dense(13, "relu"),
        lambda: layers.Dense(13, use_bias=False),
        lambda: layers.Dense(13, trainable=False),
    ),
    "GRU": side_by_side(
        gru(), gru(return_sequences=True), gru(use_bias=False), gru(go_backwards=True, unroll=True)
    ),
    "GRU-plain": side_by_side(
        gru(reset_after=False),
        gru(reset_after=False, use_bias=False, return_sequences=True),
        gru(activation="relu", recurrent_activation="hard_sigmoid"),
    ),
    "GRU-stack": gru_stack,
    "BatchNormalization": side_by_side(
        norm(momentum=0.5),
        norm(axis=1, epsilon=0.1),
        norm(center=False),
        norm(scale=False),
        norm(trainable=False),
    ),
    "BatchNormalization-called-with-training": lambda x: norm()()(x, training=False),
    "Activation": lambda x: activations(layers.Rescaling(7.0)(x)),
    "Rescaling": side_by_side(
        lambda: layers.Rescaling(1 / 255, -1), lambda: layers.Rescaling(list(range(7)), [0.5] * 7)
    ),
    "Reshape": lambda x: layers.Dense(3)(layers.Reshape((7, -1))(x)),
    "Flatten": lambda x: layers.Flatten()(x),
    "Add": lambda x: layers.Add()([x, layers.Dense(7)(x), x, layers.Dense(1)(x)]),
    "Add-across-ranks": lambda x: layers.Add()([layers.GRU(7)(x), x]),
    "Concatenate": lambda x: layers.Concatenate(axis=1)([x, layers.Dense(7)(x), x]),
    "shared": shared,
    "1D": on(
        (9, 4),
        lambda: [
            layers.Conv1D(3, 3, padding="causal", dilation_rate=2),
            layers.Conv1D(4, 2, 2, "same", groups=2),
            layers.Conv1DTranspose(3, 3, 2, "same"),
            layers.Conv1DTranspose(3, 2, 3, **FIRST),
            layers.DepthwiseConv1D(3, depth_multiplier=2),
            layers.SeparableConv1D(3, 3, activation="relu"),
            layers.MaxPooling1D(2, padding="same"),
            layers.AveragePooling1D(3, 2),
            layers.GlobalMaxPooling1D(),
            layers.GlobalAveragePooling1D(keepdims=True),
            layers.ZeroPadding1D((1, 2)),
            layers.Cropping1D((2, 1)),
            layers.UpSampling1D(3),
            layers.SpatialDropout1D(0.0),
        ],
    ),
    "2D": on(
        (6, 7, 4),
        lambda: [
            layers.Conv2D(3, 3, 2, "same"),
            layers.Conv2D(3, (3, 2), dilation_rate=2, use_bias=False, **FIRST),
            layers.Conv2DTranspose(3, (3, 4), 2, "same"),
            layers.Conv2DTranspose(2, (1, 2), 3, "same"),
            layers.Conv2DTranspose(2, 3, 2, output_padding=1),
            layers.Conv2DTranspose(2, (3, 4), 2, "same", 1),
            layers.DepthwiseConv2D(3, 2, "same", 2),
            layers.SeparableConv2D(5, 2, padding="same", depth_multiplier=2),
            layers.MaxPooling2D(3, 2, "same"),
            layers.AveragePooling2D(3, 1, "same"),
            layers.AveragePooling2D(2, **FIRST),
            layers.GlobalAveragePooling2D(**FIRST),
            layers.GlobalMaxPooling2D(keepdims=True),
            layers.ZeroPadding2D(((0, 1), (2, 3))),
            layers.Cropping2D((1, 2)),
            layers.UpSampling2D((2, 3)),
            layers.UpSampling2D(interpolation="bilinear"),
            layers.Flatten(**FIRST),
            layers.Permute((3, 1, 2)),
        ],
    ),
    "3D": on(
        (4, 5, 3, 2),
        lambda: [
            layers.Conv3D(3, 2, padding="same"),
            layers.Conv3DTranspose(2, 2, 2),
            layers.MaxPooling3D(),
            layers.AveragePooling3D(2),
            layers.GlobalAveragePooling3D(),
            layers.GlobalMaxPooling3D(),
            layers.ZeroPadding3D(1),
            layers.Cropping3D(((1, 0), (1, 1), (0, 1))),
            layers.UpSampling3D(),
        ],
    ),
    "normalization": on(
        (3, 5, 6),
        lambda: [
            layers.LayerNormalization(),
            layers.LayerNormalization([1, 3], center=False),
            layers.GroupNormalization(2),
            layers.GroupNormalization(-1, 1, scale=False),
            layers.UnitNormalization(),
            layers.Normalization(),
            layers.Normalization(2, mean=[1, 2, 3, 4, 5], variance=[5, 4, 3, 2, 1]),
            layers.Normalization(None, mean=2.0, variance=3.0, invert=True),
        ],
    ),
    "activation-layers": on(
        (5, 6),
        lambda: [
            layers.ReLU(0.5),
            layers.ReLU(0.6, 0.1, 0.2),
            layers.LeakyReLU(),
            layers.ELU(0.5),
            layers.Softmax(1),
            layers.PReLU(),
            layers.PReLU(shared_axes=[1]),
            layers.Dense(3, layers.LeakyReLU(0.1)),
            layers.Identity(),
            layers.ActivityRegularization(0.001, 0.002),
        ],
    ),
    "recurrent": recurrent,
    "recurrent-masked": lambda x: recurrent(x, masked),
    "TimeDistributed": on(
        (2, 3, 4),
        lambda: [
            layers.TimeDistributed(layers.Dense(3, "softmax")),
            layers.TimeDistributed(layers.LSTM(3)),
            layers.TimeDistributed(inner_model()),
        ],
    ),
    "RepeatVector": lambda x: layers.RepeatVector(3)(layers.Flatten()(x)),
    "MultiHeadAttention": attention,
    "masks": masks,
    "merges": merges,
    "operations": operations,
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients(anywhere, case):
    keras.utils.set_random_seed(1)
    inputs = keras.Input((5, 3))
    # The gradients of the layer in front show the gradient of the input.
    model = randomize(keras.Model(inputs, CASES[case](layers.Dense(7, "tanh")(inputs))))
    x = random(BATCH, 5, 3)
    expected = to_numpy(model(x))
    actual = anywhere.predict(model, x)
    assert actual.dtype == np.float32
    parts = len(ACTIVATIONS) if case == "Activation" else 1
    for ours, theirs in zip(*(np.split(y, parts, -1) for y in (actual, expected)), strict=True):
        assert_close(ours, theirs)
    if case != "Activation":
        assert_same_gradients(anywhere, model, "mse", x, random(*expected.shape, seed=1))


def test_an_lstms_first_state_may_be_a_slice(anywhere):
    inputs = keras.Input((5, 3))
    wide = layers.Dense(16)(layers.Flatten()(inputs))
    state = [wide[:, :8], wide[:, 8:]]
    model = randomize(keras.Model(inputs, layers.LSTM(8)(inputs, initial_state=state)))
    assert_same_gradients(anywhere, model, "mse", random(BATCH, 5, 3), random(BATCH, 8, seed=1))


def test_each_activations_gradient(anywhere):
    keras.utils.set_random_seed(1)
    inputs = keras.Input((3,))
    outputs = layers.Concatenate()([layers.Dense(13, name)(inputs) for name in ACTIVATIONS])
    x, y = 3 * random(BATCH, 3), random(BATCH, 13 * len(ACTIVATIONS), seed=1)
    assert_same_gradients(anywhere, randomize(keras.Model(inputs, outputs)), "mse", x, y)


def test_embedding(anywhere):
    model = sequential((5,), layers.Embedding(11, 13), layers.GRU(3))
    x = classes(11, BATCH, 5)
    assert_close(anywhere.predict(model, x), to_numpy(model(x)))
    assert_same_gradients(anywhere, model, "mse", x, random(BATCH, 3))


def test_dropout_is_keras_arithmetic_on_our_mask(anywhere):
    """With targets of 0 and one sample, a bias moves only where its unit was kept."""
    model = sequential((3,), layers.Dense(130), layers.Dropout(0.25))
    model.compile(keras.optimizers.SGD(1.0), "mse")
    x, y = random(1, 3), np.zeros((1, 130), "float32")
    output = to_numpy(model(x))
    assert_close(anywhere.predict(model, x), output)

    run = anywhere.train(model, x, y)
    gradient = model.get_weights()[1] - run.weights["dense/vars/1"]
    kept = gradient != 0
    assert 80 < kept.sum() < 115
    in_keras = to_numpy(layers.Dropout(0.25)(np.ones((1, 130)), training=True)).max()
    assert_close(gradient, 2 * output[0] * kept * in_keras**2 / 130)
    assert_close(run.report["history"][0]["loss"], np.mean((output * kept * in_keras) ** 2))


def test_attention_at_padding(abreast):
    """Only the output: Keras' back ends differ in the gradient there."""
    inputs = keras.Input((5, 3))
    x = layers.Dense(7)(inputs)
    kinds = [layers.MultiHeadAttention(2, 3, dropout=rate) for rate in (0.0, 0.1)]
    model = randomize(
        keras.Model(inputs, joined([kind(masked(x), masked(x, 1)) for kind in kinds]))
    )
    x = random(BATCH, 5, 3)
    assert_close(abreast.predict(model, x), to_numpy(model(x)))


NOISES = [
    layers.GaussianNoise(0.5),
    layers.GaussianDropout(0.3),
    layers.AlphaDropout(0.3),
    layers.SpatialDropout1D(0.3),
]


@pytest.mark.parametrize("noise", NOISES, ids=lambda layer: type(layer).__name__)
def test_noise_has_keras_distribution_and_follows_the_sample(anywhere, noise):
    model = sequential((4, 50), layers.Dense(50), noise)
    model.compile(keras.optimizers.SGD(0.1), "mse", metrics=["mae"])
    x = random(400, 4, 50)
    clean = to_numpy(model(x))
    change = np.array([to_numpy(model(x, training=True)) - clean for _ in range(5)])
    runs = [anywhere.train(model, x, clean, batch_size=400, workers=n) for n in (1, 2)]
    scores = runs[0].report["history"][0]
    assert [scores["loss"], scores["mae"]] == pytest.approx(
        [np.mean(change**2), np.abs(change).mean()], rel=0.04
    )
    assert_all_close(runs[1].weights, runs[0].weights)


def test_recurrent_dropout_acts_in_training_alone_and_follows_the_sample(anywhere):
    model = sequential(
        (5, 3),
        layers.LSTM(8, recurrent_dropout=0.5, return_sequences=True),
        layers.GRU(8, recurrent_dropout=0.5),
    )
    model.compile(keras.optimizers.SGD(0.1), "mse")
    x = random(BATCH, 5, 3)
    clean = to_numpy(model(x))
    assert_close(anywhere.predict(model, x), clean)
    runs = [anywhere.train(model, x, clean, batch_size=BATCH, workers=n) for n in (1, 2)]
    assert runs[0].report["history"][0]["loss"] > 1e-4
    assert_all_close(runs[1].weights, runs[0].weights)

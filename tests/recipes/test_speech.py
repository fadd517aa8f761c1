"""abreast-speech, against SciPy, jiwer and plain PyTorch."""

import itertools
import json
from collections import Counter

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from scipy import signal, special
from torch.nn import functional

from bench import processes
from corpora import PLAIN, SMALL, TEXTS, spoken, write_corpus
from harness import BUILD, ROOT, Abreast, assert_all_close, assert_close, random
from recipes import Recipe, stored_model


@pytest.fixture
def speech(abreast):
    return Recipe("abreast-speech", abreast)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    data, options = write_corpus(folder)
    recipe = Recipe("abreast-speech", Abreast(folder, "cpu"))
    return data, recipe.train(data, epochs=150, cache=True, **options, **PLAIN)


def probe(*words, given=None):
    program = [BUILD / "tests" / "speech-probe", *map(str, words)]
    return json.loads(processes.run(program, input=json.dumps(given), text=True, check=True).stdout)


def scipy_features(sound, rate, bands):
    width, stride = rate // 50, rate // 100
    hertz, _, spectrum = signal.stft(
        sound, rate, "hann", width, width - stride, boundary=None, padded=False
    )
    power = np.abs(spectrum.T * width / 2) ** 2
    if bands:
        corners = 700 * (10 ** (np.linspace(0, np.log10(1 + rate / 1400), bands + 2)) - 1)
        power = (
            power
            @ np.array([np.interp(hertz, corners[i : i + 3], [0, 1, 0]) for i in range(bands)]).T
        )
    levels = np.log((power if bands else power[:, :-1]) + 1e-10)
    return (levels - levels.mean()) / levels.std()


@pytest.mark.parametrize(
    ("rate", "bands", "count"), [(16000, 0, 160), (8000, 40, 40), (22050, 64, 64)]
)
def test_features_agree_with_scipy(tmp_path, rate, bands, count):
    channels = np.stack([spoken("ab", rate), spoken("éa", rate)], 1)
    soundfile.write(tmp_path / "a.flac", channels, rate)
    expected = scipy_features(soundfile.read(tmp_path / "a.flac")[0].mean(1), rate, bands)
    assert expected.shape[1] == count
    assert_close(probe("features", tmp_path / "a.flac", rate, bands, 1), expected)


@pytest.mark.parametrize(
    ("rate", "speed", "up", "down"), [(44100, 1, 80, 441), (8000, 1.1, 10, 11)]
)
def test_another_rate_or_speed_agrees_with_scipy(tmp_path, rate, speed, up, down):
    sound = signal.sosfilt(signal.butter(4, 2000, fs=rate, output="sos"), 0.1 * random(rate))
    soundfile.write(tmp_path / "a.wav", sound, rate, "FLOAT")
    ours = np.array(probe("features", tmp_path / "a.wav", 8000, 40, speed))
    expected = scipy_features(signal.resample_poly(sound, up, down), 8000, 40)
    assert ours.shape == expected.shape
    # The two filters differ near half the rate, which moves the mean and the deviation too.
    assert np.corrcoef(ours[:, :34].flat, expected[:, :34].flat)[0, 1] > 0.9999


def collapsed(path, blank):
    return tuple(int(label) for label, _ in itertools.groupby(path) if label != blank)


def test_decoding_agrees_with_a_search_of_every_path():
    logits = random(40, 6, 3)
    found = probe("decode", 200, given=logits.tolist())
    for utterance, ours in zip(logits, found, strict=True):
        chances, totals = special.softmax(utterance, 1), Counter()
        for path in itertools.product(range(3), repeat=6):
            totals[collapsed(path, 2)] += chances[range(6), path].prod()
        assert tuple(ours["beam"]) == totals.most_common(1)[0][0]
        assert tuple(ours["greedy"]) == collapsed(utterance.argmax(1), 2)
    assert sum(one["beam"] != one["greedy"] for one in found) > 5


def test_a_narrow_beam_does_not_underflow_in_a_long_utterance():
    logits = 6 * random(1, 4000, 29)
    (found,) = probe("decode", 8, given=logits.tolist())

    def loss(labels):
        given = torch.tensor(logits[0]).double().log_softmax(1), torch.tensor(labels)
        return functional.ctc_loss(*given, (4000,), (len(labels),), 28, "sum")

    assert loss(found["beam"]) <= loss(found["greedy"])


def test_it_overfits_a_few_utterances(speech, taught):
    data, run = taught
    assert run.history[-1]["word_error_rate"] == 0 < run.history[0]["word_error_rate"]
    assert run.history[-1]["gradient_norm"] > 0
    assert 'said "é", heard "é"' in run.stderr
    assert speech.ask("evaluate", run.out, data, beam_width=8)["character_error_rate"] == 0

    other = data.parent / "other.flac"
    soundfile.write(other, np.stack([soundfile.read(data.parent / "2.wav")[0]] * 2, 1), 8000)
    assert speech.run("transcribe", run.out, other, workers=2).stdout == f"{other}\tab ba\n"


def test_error_rates_agree_with_jiwer_on_any_devices(speech, taught):
    data, run = taught
    said = ["a a", "b", "ab bb é", "ü", "bb", "b a", "é", "ba b", "a"]
    rows = [f"{data.parent}/{i}.wav,0,{text}\n" for i, text in enumerate(said)]
    (wrong := speech.abreast.path(".csv")).write_text(
        "wav_filename,wav_filesize,transcript\n" + "".join(rows)
    )
    scores = speech.ask("evaluate", run.out, wrong, workers=3, batch_size=4)
    assert [row["heard"] for row in scores["utterances"]] == TEXTS
    assert scores["word_error_rate"] == pytest.approx(jiwer.wer(said, TEXTS))
    assert scores["character_error_rate"] == pytest.approx(jiwer.cer(said, TEXTS))

    options = SMALL | {
        "vocabulary": data.parent / "letters.txt",
        "learning_rate": 0,
        "batch_size": 4,
    }
    options |= {"weights": run.out / "model.safetensors", "freeze": "*norm", "val_data": wrong}
    (epoch,) = speech.train(data, workers=3, **options).history
    known = said[:3] + said[4:], TEXTS[:3] + TEXTS[4:]
    assert epoch["val_word_error_rate"] == pytest.approx(jiwer.wer(*known))
    assert epoch["val_character_error_rate"] == pytest.approx(jiwer.cer(*known))


def test_padding_reaches_neither_the_statistics_nor_the_backward_gru_nor_the_loss(
    speech, taught, tmp_path
):
    data, run = taught
    options = SMALL | PLAIN | {"vocabulary": data.parent / "letters.txt", "learning_rate": 0}
    options |= {"weights": run.out / "model.safetensors"}
    # With nothing to learn, validation is of the same model: with no padding, and with much.
    # Wrong transcripts keep its loss well above rounding.
    (wrong := data.with_name("wrong.csv")).write_text(data.read_text().replace(",b", ",é"))
    alone, together = (
        speech.train(data, val_data=wrong, freeze="*norm", batch_size=size, **options).history[0]
        for size in (1, 9)
    )
    assert together["val_loss"] == pytest.approx(alone["val_loss"], rel=1e-5)

    moved = speech.train(data, batch_size=9, **options).weights
    kernel = torch.tensor(run.weights["conv1/kernel"]).permute(3, 2, 0, 1)
    outputs = []
    for i in range(len(TEXTS)):
        x = torch.tensor(scipy_features(soundfile.read(data.parent / f"{i}.wav")[0], 8000, 40))
        x = functional.pad(x.float(), (1, 2, 1, 2 + len(x) % 2))
        outputs.append(functional.conv2d(x[None], kernel, stride=2))
    variance, mean = torch.var_mean(torch.cat(outputs, 1), (1, 2), correction=0)
    for name, batch in [("conv1_norm/moving_mean", mean), ("conv1_norm/moving_variance", variance)]:
        assert_close((moved[name] - 0.9 * run.weights[name]) / 0.1, batch, name)


def test_a_split_model_gives_the_same_weights_and_a_stopped_run_goes_on(speech, tmp_path):
    data, options = write_corpus(tmp_path)
    options |= {
        "optimizer": "sgd",
        "learning_rate": 0.02,
        "batch_size": 4,
        "schedule": "ExponentialDecay(decay_steps=9,decay_rate=0.5)",
    }
    whole = speech.train(data, epochs=2, **options)
    first, _ = speech.abreast.devices(2)["devices"].split(",")
    options |= {"workers": 2, "place": f"conv1..gru1={first}", "micro_batches": 1}
    split = speech.train(data, epochs=1, **options)
    assert_all_close(speech.train(data, epochs=2, out=split.out, **options).weights, whole.weights)
    assert "--noise" in speech.refusal("train", data, epochs=3, out=split.out, noise=0.3, **options)


def test_bad_samples_are_named_and_left_out(speech, tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(24000), 8000)
    soundfile.write(tmp_path / "none.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "nan.wav", np.full(800, np.nan), 8000, "FLOAT")
    soundfile.write(tmp_path / "cut.flac", 0.1 * random(40000), 8000)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:30000])
    (tmp_path / "text.wav").write_text("no sound at all")
    reasons = {
        "text.wav,0,a": "cannot read",
        "absent.wav,0,a": "cannot read",
        "cut.flac,0,a": "cut.flac",
        "none.wav,0,a": "holds no sound",
        "nan.wav,0,a": "not numbers",
        "0.wav,0,aaaaaa": "needs 11 steps, and its 0.18 s of sound make 9",
        "0.wav,0,añ": '"ñ" (U+00F1) is not in the vocabulary',
        "0.wav,0,a, b": "too many columns",
    }
    data, options = write_corpus(tmp_path, [*reasons, ",,", "long.wav,0,a"])
    data.write_bytes(b"\xef\xbb\xbf" + data.read_bytes().replace(b"\n", b"\r\n"))
    run = speech.train(data, workers=2, max_duration=2, **options)
    for number, (line, reason) in enumerate(zip(run.left_out(), reasons.values(), strict=True), 11):
        assert f"line {number}" in line
        assert reason in line
    assert "1 more left out, being longer than 2 s" in run.stderr
    assert sum(run.samples) == len(TEXTS)
    refusal = speech.refusal("train", data, strict=True, **options)
    assert all(reason in refusal for reason in reasons.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "huge"}, "expected full or small"),
        ({"features": "spectrogram", "mel_bands": 20}, "--mel-bands needs --features mel"),
        ({"mel_bands": 150}, "150 mel bands are too many"),
        ({"cache": True}, "--cache needs"),
        ({"max_duration": 0.01}, "longer than --max-duration"),
        ({"vocabulary": ROOT / "LICENSE"}, "line 1: expected one character"),
        ({"val_data": ROOT / "LICENSE"}, "does not name its columns"),
    ],
)
def test_refusals(speech, tmp_path, options, message):
    data, usual = write_corpus(tmp_path)
    assert message in speech.refusal("train", data, **(usual | options))


def test_the_full_preset_has_the_stated_sizes(speech, tmp_path):
    data, options = write_corpus(tmp_path)
    run = speech.train(data, vocabulary=options["vocabulary"], steps=1, batch_size=2)
    shapes = [array.shape for name, array in run.weights.items() if name.endswith("/kernel")]
    expected = [(11, 41, 1, 32), (11, 21, 32, 64), (11, 21, 64, 96), (1600, 1600), (1600, 5)]
    assert Counter(shapes) == Counter(expected + [(20 * 96, 2400)] * 2 + [(1600, 2400)] * 8)
    assert "Adam scheduled from 0.0001" in run.stderr


def test_a_model_of_version_1(speech, tmp_path):
    model, expected = stored_model("speech-1.json", tmp_path)
    scores = speech.ask("evaluate", model, write_corpus(tmp_path)[0])
    assert [row["heard"] for row in scores["utterances"]] == expected

"""Made-up speech and pictures, as the recipes read them."""

import itertools
import wave

import numpy as np
from PIL import Image

from harness import random

LETTERS = "abé "
TEXTS = ["a", "b é", "ab ba", "é", "bb", "a b", "éa", "ba é b", ""]
SMALL = {"preset": "small", "sample_rate": 8000}
PLAIN = {"speed_change": 0, "noise": 0}


def spoken(text, rate=8000):
    """Each character is a tone."""
    time = np.arange(int(0.08 * rate)) / rate
    pause = np.zeros(int(0.035 * rate))
    tones = [np.sin(2 * np.pi * 600 * (1 + LETTERS.index(c)) * time) for c in text]
    sound = np.concatenate([pause, *itertools.chain(*((tone, pause) for tone in tones)), pause])
    return 0.3 * sound + 0.01 * random(len(sound), seed=len(text))


def write_corpus(folder, more=()):
    for i, text in enumerate(TEXTS):
        with wave.open(str(folder / f"{i}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(np.floor(spoken(text) * 2**15).astype("<i2").tobytes())
    rows = [f"{i}.wav,0,{text}" for i, text in enumerate(TEXTS)]
    lines = ["wav_filename,wav_filesize,transcript", *rows, *more]
    (folder / "data.csv").write_text("\n".join(lines) + "\n")
    (folder / "letters.txt").write_text("# a comment\n" + "\n".join(LETTERS) + "\n")
    return folder / "data.csv", SMALL | {"vocabulary": folder / "letters.txt"}


COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220)}
TINY = {"preset": "tiny", "size": 64}
EDGES = ("xmin", "ymin", "xmax", "ymax")


def annotation(objects, size=None, name="wrong.jpg"):
    """Each object is a name, VOC's four numbers, and perhaps whether it is difficult."""
    text = f"<annotation><filename>{name}</filename>"
    if size:
        text += "<size><width>{}</width><height>{}</height></size>".format(*size)
    for kind, box, *difficult in objects:
        edges = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(EDGES, box, strict=True))
        text += f"<object><name>{kind}</name><difficult>{len(difficult)}</difficult>"
        text += f"<bndbox>{edges}</bndbox></object>"
    return text + "</annotation>"


def scene(seed, width=96, height=64):
    """A red rectangle on the left, and a blue one on the right."""
    generator = np.random.default_rng(seed)
    pixels = generator.integers(100, 150, (height, width, 3), dtype="uint8")
    objects = []
    for side, (kind, colour) in enumerate(COLOURS.items()):
        w, h = generator.integers(16, 30, 2)
        x, y = (
            generator.integers(width // 2 - w) + side * width // 2,
            generator.integers(height - h),
        )
        pixels[y : y + h, x : x + w] = colour
        objects.append((kind, (x + 1, y + 1, x + w, y + h)))
    return Image.fromarray(pixels), objects


def write_folder(folder, count=6, names=("JPEGImages", "Annotations")):
    pictures, annotations = (folder / name for name in names)
    pictures.mkdir(parents=True), annotations.mkdir()
    for i in range(count):
        picture, objects = scene(i)
        picture.save(pictures / f"{i}.png")
        (annotations / f"{i}.xml").write_text(annotation(objects, picture.size))
    return folder

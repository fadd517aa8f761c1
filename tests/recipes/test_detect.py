"""abreast-detect, against OpenCV, Keras and a published mAP package."""

import re
import shutil
from xml.etree import ElementTree

import cv2
import keras
import numpy as np
import pytest
from keras import layers
from mean_average_precision import MetricBuilder
from PIL import Image, ImageOps

from corpora import COLOURS, TINY, annotation, scene, write_folder
from harness import DATA, Abreast, assert_close, needs_data
from keras_reference import randomize, to_numpy
from recipes import Recipe, stored_model


@pytest.fixture
def detect(abreast):
    return Recipe("abreast-detect", abreast)


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    data = write_folder(folder / "data", 4)
    recipe = Recipe("abreast-detect", Abreast(folder, "cpu"))
    return data, recipe.train(data, epochs=110, no_augment=True, cache=True, **TINY)


def corners(detection):
    return [detection["box"][side] for side in ("left", "top", "right", "bottom")]


def test_it_overfits_a_few_pictures_and_draws_their_boxes(detect, taught, tmp_path):
    data, run = taught
    assert detect.ask("evaluate", run.out, data, iou=0.75)["mean_average_precision"] == 1
    found = detect.ask("predict", run.out, data / "JPEGImages", out=tmp_path, workers=2)["pictures"]
    for seed, row in enumerate(found):
        picture, objects = scene(seed)
        boxes = {one["name"]: corners(one) for one in row["detections"]}
        assert len(row["detections"]) == 2
        for kind, box in objects:
            assert boxes[kind] == pytest.approx(np.subtract(box, (1, 1, 0, 0)), abs=3)
        change = np.abs(
            np.array(Image.open(tmp_path / f"{seed}.boxes.jpg"), int) - np.array(picture)
        ).max(2)
        left, _, right, bottom = map(round, boxes["red"])
        assert change[bottom - 2 : bottom, left:right].mean() > 30 > np.median(change)


@pytest.mark.parametrize("at_eleven_points", [False, True])
def test_map_agrees_with_the_published_package(detect, taught, tmp_path, at_eleven_points):
    data, run = write_folder(tmp_path / "data", 23), taught[1]
    found = detect.ask("predict", run.out, data / "JPEGImages", min_score=0.001)["pictures"]
    reference = MetricBuilder.build_evaluation_metric("map_2d", async_mode=False, num_classes=2)
    number = list(COLOURS).index
    for row in found:
        objects = scene(int(re.findall(r"(\d+)\.png", row["file"])[0]))[1]
        # It counts pixels as VOC does.
        detections = [
            [*np.add(corners(d), (1, 1, 0, 0)), number(d["name"]), d["score"]]
            for d in row["detections"]
        ]
        reference.add(
            np.reshape(detections, (-1, 6)),
            np.array([[*box, number(kind), 0, 0] for kind, box in objects]),
        )
    points = np.linspace(0, 1, 11) if at_eleven_points else None
    expected = reference.value(iou_thresholds=0.4, recall_thresholds=points)["mAP"]
    options = {"eleven_points": True} if at_eleven_points else {}
    ours = detect.ask("evaluate", run.out, data, iou=0.4, workers=3, **options)
    assert 0.1 < expected < 0.95
    assert ours["mean_average_precision"] == pytest.approx(expected, abs=1e-5)


def test_difficult_objects_count_neither_way(detect, taught, tmp_path):
    data = shutil.copytree(taught[0], tmp_path / "data")
    found, other = scene(0)[1]
    unseen = ("red", (50, 1, 60, 9))
    for last, expected in [((*unseen, True), [4, 3, 1]), (unseen, [4, 4, 0.75])]:
        (data / "Annotations" / "0.xml").write_text(annotation([(*found, True), other, last]))
        blue, red = detect.ask("evaluate", taught[1].out, data)["classes"]
        assert [blue["objects"], red["objects"], red["average_precision"]] == expected


def in_opencv(prefix, picture):
    """Each slot's box in pixels, and its scores."""
    network = cv2.dnn.readNetFromDarknet(f"{prefix}.cfg", f"{prefix}.weights")
    network.setInput(cv2.dnn.blobFromImage(np.array(picture), 1 / 255))
    rows = np.concatenate(network.forward(network.getUnconnectedOutLayersNames()))
    boxes = np.concatenate([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1)
    return boxes.clip(0, 1) * np.tile(picture.size, 2), rows[:, 5:]


@pytest.mark.parametrize("preset", ["tiny", "full"])
def test_an_exported_model_gives_the_same_in_opencv_and_comes_back(detect, tmp_path, preset):
    data, prefix = write_folder(tmp_path / "data", 4), tmp_path / "export" / "model"
    options = {"preset": preset, "size": "96x64", "steps": 3 if preset == "full" else 20}
    run = detect.train(data, **options)
    detect.run("export", run.out, prefix, workers=0)
    assert "is there already" in detect.refusal("export", run.out, prefix, workers=0)
    names = prefix.with_suffix(".names").read_text().splitlines()
    with prefix.with_suffix(".cfg").open("r+") as file:  # or OpenCV would zero the low scores
        text = file.read().replace("[yolo]", "[yolo]\nthresh=0")
        file.seek(0), file.write(text)
    boxes, scores = in_opencv(prefix, scene(0)[0])
    (row,) = detect.ask("predict", run.out, data / "JPEGImages" / "0.png", min_score=0, nms_iou=1)[
        "pictures"
    ]
    assert len(row["detections"]) == scores.size
    for one in row["detections"]:
        errors = np.abs(boxes - corners(one)).max(1) / 96 + np.abs(
            scores[:, names.index(one["name"])] / one["score"] - 1
        )
        assert errors.min() < 1e-3
    if preset == "tiny":
        still = {"weights": f"{prefix}.weights", "learning_rate": 0, "freeze": "norm*"}
        back = detect.train(data, **options | {"steps": 1}, **still)
        assert all(np.array_equal(back.weights[name], run.weights[name]) for name in run.weights)


def test_transfer_to_other_classes_with_the_backbone_frozen(detect, taught, tmp_path):
    data, run = taught
    detect.run("export", run.out, tmp_path / "pretrained", workers=0)
    backbone = sum(
        a.size for name, a in run.weights.items() if int(re.findall(r"\d+", name)[0]) < 15
    )
    (tmp_path / "tiny.conv.15").write_bytes(
        (tmp_path / "pretrained.weights").read_bytes()[: 20 + 4 * backbone]
    )
    for pretrained in (tmp_path / "pretrained.weights", tmp_path / "tiny.conv.15", run.out):
        moved = detect.train(
            data, weights=pretrained, classes="red", freeze_backbone=True, steps=2, **TINY
        )
        assert moved.design["classes"] == ["red"]
        assert moved.weights["conv15/bias"].shape == (18,)
        for name in ("conv0/kernel", "norm12/moving_mean", "norm12/gamma"):
            assert np.array_equal(moved.weights[name], run.weights[name])
        assert (
            0 < np.abs(moved.weights["conv13/kernel"] - run.weights["conv13/kernel"]).max() < 1e-3
        )
    assert "not those of the full network" in detect.refusal(
        "train", data, weights=tmp_path / "pretrained.weights"
    )


def keras_tiny(classes):
    """Its layers are made in Darknet's order, and stored in another."""

    def block(x, filters, size=3):
        x = layers.Conv2D(filters, size, padding="same", use_bias=False)(x)
        return layers.LeakyReLU(0.1)(layers.BatchNormalization()(x))

    x = inputs = keras.Input((None, None, 3))
    for filters in (16, 32, 64, 128, 256):
        x = layers.MaxPooling2D()(fine := block(x, filters))
    x = block(block(layers.MaxPooling2D(2, 1, "same")(block(x, 512)), 1024), 256, 1)
    wide = block(x, 512)
    coarse = layers.Conv2D(3 * (5 + classes), 1)(wide)
    x = block(layers.Concatenate()([layers.UpSampling2D()(block(x, 128, 1)), fine]), 256)
    return keras.Model(inputs, [coarse, layers.Conv2D(3 * (5 + classes), 1)(x)])


def test_transfer_from_keras(detect, tmp_path):
    keras.utils.set_random_seed(0)
    model, data = keras_tiny(2), write_folder(tmp_path / "data", 2)
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            randomize(layer)
    model.save(tmp_path / "pretrained.h5")
    options = {
        "weights": tmp_path / "pretrained.h5",
        "learning_rate": 0,
        "freeze": "norm*",
        "preset": "tiny",
        "size": "96x64",
    }
    run = detect.train(data, **options)
    (row,) = detect.ask("predict", run.out, data / "JPEGImages" / "0.png", min_score=0, nms_iou=1)[
        "pictures"
    ]
    outputs = model(np.array(scene(0)[0], "float32")[None] / 255)
    chances = 1 / (1 + np.exp(-np.concatenate([to_numpy(y).reshape(-1, 7) for y in outputs])))
    assert_close(
        sorted(one["score"] for one in row["detections"]),
        np.sort((chances[:, 4:5] * chances[:, 5:]).flat),
    )
    fewer = detect.train(data, classes="blue", **options)
    assert np.array_equal(fewer.weights["conv21/kernel"], run.weights["conv21/kernel"])
    assert fewer.weights["conv22/kernel"].shape == (1, 1, 256, 18)


@pytest.mark.parametrize("code", range(2, 9))
def test_exif_rotation(detect, taught, tmp_path, code):
    """Half of the annotations are of the upright picture, and where that can be told, half not."""
    inverse = {6: 8, 8: 6}.get(code, code)

    def stored(picture):
        picture.getexif()[0x112] = inverse
        return ImageOps.exif_transpose(picture)

    data = write_folder(tmp_path / "data", 0)
    for i in range(4):
        picture, objects = scene(i)
        (exif := Image.Exif())[0x112] = code
        stored(picture).save(
            data / "JPEGImages" / f"{i}.JPG", exif=exif, quality=100, subsampling=0
        )
        if code >= 5 and i % 2:
            picture = stored(picture)
            places = [
                np.nonzero((np.array(picture) == colour).all(2)) for colour in COLOURS.values()
            ]
            objects = [
                (k, (x.min() + 1, y.min() + 1, x.max() + 1, y.max() + 1))
                for k, (y, x) in zip(COLOURS, places, strict=True)
            ]
        (data / "Annotations" / f"{i}.xml").write_text(annotation(objects, picture.size))
    assert (
        detect.ask("evaluate", taught[1].out, data, strict=True, iou=0.75)["mean_average_precision"]
        == 1
    )


def test_bad_samples_are_named_and_left_out(detect, tmp_path):
    data = write_folder(tmp_path / "data", 3)
    pictures, annotations = data / "JPEGImages", data / "Annotations"
    picture, objects = scene(0)
    good = annotation(objects)
    cases = {
        "bom": ("\ufeff" + good, None),
        "no-objects": (annotation([]), None),
        "zero-size": (annotation(objects, (0, 0)), None),
        "a-empty": ("", "the file is empty"),
        "b-cut": (good[:60], "it is not XML"),
        "c-flat": (annotation([("red", (5, 5, 5, 9))]), "object 1 (red) has a box with no area"),
        "d-outside": (annotation([("red", (200, 5, 210, 9))]), "is outside the picture"),
        "e-word": (annotation([("red", (5, 5, "nan", 9))]), '<xmax> is "nan"'),
        "f-resized": (annotation(objects, (192, 128)), "it is for 192x128 pixels"),
        "g-cut-picture": (good, "cannot read"),
        "h-no-picture": (good, "there is no picture"),
    }
    for name, (text, _) in cases.items():
        picture.save(pictures / f"{name}.jpg")
        (annotations / f"{name}.xml").write_text(text)
    (pictures / "g-cut-picture.jpg").write_bytes((pictures / "bom.jpg").read_bytes()[:900])
    (pictures / "h-no-picture.jpg").unlink()
    (annotations / "renamed.xml").write_text(annotation(objects, name="C:\\photos\\0.png"))
    for stray in (annotations / "._0.xml", annotations / "classes.txt", pictures / "Thumbs.db"):
        stray.write_text("stray")

    run = detect.train(data, workers=2, **TINY)
    bad = {name: reason for name, (_, reason) in cases.items() if reason}
    for line, (name, reason) in zip(run.left_out(), bad.items(), strict=True):
        assert f"{name}.xml" in line
        assert reason in line
    assert sum(run.samples) == 7
    refusal = detect.refusal("train", data, strict=True, **TINY)
    assert all(reason in refusal for reason in bad.values())


def test_every_layout_and_fractions_give_the_same_boxes(detect, tmp_path):
    def anchors(folder):
        return detect.run("anchors", folder, preset="tiny", strict=True, workers=0).stdout

    expected = anchors(write_folder(tmp_path / "plain"))
    for i, place in enumerate([".", "images", "train", "Train/images"]):
        beside = shutil.copytree(tmp_path / "plain" / "Annotations", tmp_path / str(i) / place)
        shutil.copytree(tmp_path / "plain" / "JPEGImages", beside, dirs_exist_ok=True)
        assert anchors(tmp_path / str(i)) == expected, place

    data = write_folder(tmp_path / "fractions")
    for i in range(6):
        picture, objects = scene(i)
        scaled = [(kind, np.divide(box, picture.size * 2).round(4)) for kind, box in objects]
        size = [picture.size, None, (1, 1)][i % 3]
        (data / "Annotations" / f"{i}.xml").write_text(annotation(scaled, size))
    assert anchors(data) == expected
    (data / "Annotations" / "5.xml").write_text(annotation([objects[0], scaled[1]]))
    error = detect.refusal("anchors", data, strict=True, workers=0)
    assert "object 2 (blue) has its box in fractions of the picture, and others in pixels" in error


@needs_data
def test_annotations_as_tools_write_them(detect, tmp_path):
    data, boxes = write_folder(tmp_path / "data", 0), 0
    for file in (DATA / "voc-samples").glob("*.xml"):
        shutil.copy(file, data / "Annotations")
        root = ElementTree.parse(file)
        size = [int(root.findtext(f"size/{side}", "20")) for side in ("width", "height")]
        Image.new("RGB", size).save(data / "JPEGImages" / f"{file.stem}.jpg")
        boxes += len(root.findall("object/bndbox"))
    result = detect.run("anchors", data, workers=0)
    assert f"over {boxes} boxes" in result.stdout
    assert result.stderr.count("left out") == result.stderr.count("LabelMe's format, not VOC") == 1


@needs_data
def test_anchors_of_real_boxes(detect):
    result = detect.run(
        "anchors", DATA / "bccd", set="trainval", size="640x480", classes="RBC,WBC", workers=0
    )
    assert result.stderr.count("has a box with no area") == 2
    anchors = np.reshape(re.findall(r"[\d.]+", result.stdout.splitlines()[0]), (9, 2)).astype(float)
    sizes = [
        [
            int(box.findtext(f"bndbox/{axis}max")) - int(box.findtext(f"bndbox/{axis}min")) + 1
            for axis in "xy"
        ]
        for name in (DATA / "bccd/ImageSets/Main/trainval.txt").read_text().split()
        if name not in result.stderr
        for box in ElementTree.parse(DATA / f"bccd/Annotations/{name}.xml").findall("object")
        if box.findtext("name") != "Platelets"
    ]
    shared = np.minimum(np.array(sizes)[:, None], anchors).prod(2)
    best = (shared / (np.prod(sizes, 1)[:, None] + anchors.prod(1) - shared)).max(1).mean()
    assert float(re.findall(r"mean IoU ([\d.]+)", result.stdout)[0]) == pytest.approx(
        best, abs=1e-3
    )
    assert best > 0.85


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 100}, "multiples of 32"),
        ({"classes": "green"}, 'no object is a "green"'),
        ({"anchors": "1,2,3,4"}, "takes 6 anchors, not 2"),
        ({"set": "test"}, 'has no set "test"'),
        ({"freeze_backbone": True}, "needs --weights"),
        ({"cache": True}, "--cache needs"),
    ],
)
def test_refusals(detect, tmp_path, options, message):
    assert message in detect.refusal(
        "train", write_folder(tmp_path / "data", 1), **(TINY | options)
    )


def test_a_model_of_version_1(detect, tmp_path):
    model, expected = stored_model("detect-1.json", tmp_path)
    scene(0)[0].save(tmp_path / "0.png")
    (row,) = detect.ask("predict", model, tmp_path / "0.png", min_score=0.1)["pictures"]
    for found, (name, *numbers) in zip(row["detections"][:3], expected, strict=True):
        assert found["name"] == name
        assert [found["score"], *corners(found)] == pytest.approx(numbers, abs=1e-2)

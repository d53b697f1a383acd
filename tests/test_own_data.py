"""fit, predict and evaluate, from Python and from the command line."""

import csv
import io
import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import protect
from protect.classifier import regression
from protect.cli import main
from protect.datasets.own import place_in_tree, read_labelled, tree_of_labels
from protect.datasets.splits import pick_shots
from protect.hierarchy.tree import Tree
from tests.support import COLOURS, FIXTURES, TAXONOMY, picture, run, scene, write_backbone, write_photos


@pytest.fixture(scope="module")
def fit(tiny):
    return lambda *arguments, **options: protect.fit(
        *arguments, backbone=tiny, settings={"MODEL.PRECISION": "fp32"}, **options
    )


@pytest.fixture(scope="module")
def model(fit, photos):
    return fit(photos / "train")


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "model"
    model.save(folder)
    return folder


@pytest.fixture
def owl(photos):
    return photos / "test/animal/bird/owl/0.png"


def command(capsys, *arguments, code=0):
    assert main(list(map(str, arguments))) == code
    return capsys.readouterr()


@pytest.mark.parametrize("options", [{}, {"shots": 1}, {"preset": "best"}], ids=str)
def test_presets_learn_the_colours_at_every_level(fit, photos, options):
    metrics = fit(photos / "train", **options).evaluate(photos / "test")
    assert metrics["zero_shot"]["leaf_accuracy"] < 50
    assert metrics["leaf_accuracy"] > 90
    assert metrics["by_name"]["hca"] > 80


def test_more_shots_than_landmarks(fit, photos, monkeypatch):
    monkeypatch.setattr(regression, "MAX_LANDMARKS", 20)
    monkeypatch.setattr(regression, "ROWS", 16)
    model = fit(photos / "train")
    assert len(model.classifier.head.leaves.kernel.landmarks) == 20
    assert model.evaluate(photos / "test")["leaf_accuracy"] > 90


def test_each_way_to_ask(model, owl):
    def ask(**options):
        (result,) = model.predict(owl, **options)
        return result

    leaf = ask(top=9)
    assert (leaf.image, leaf.label, leaf.path, leaf.scoring) == (str(owl), "owl", ["animal", "bird", "owl"], "tree")
    assert 0.8 < sum(entry.probability for entry in leaf.top) < 1  # the rest is for none of these
    birds = sum(entry.probability for entry in leaf.top if "bird" in entry.path)
    assert ask(depth=2).label == "bird"
    assert birds < ask(depth=2).probability < 1
    assert ask(under="mammal").path[:2] == ["animal", "mammal"]
    mixed = ask(labels=["car", "Bird", "mammal/dog"], top=5)
    assert (mixed.label, mixed.scoring, len(mixed.top)) == ("bird", "tree", 3)
    assert ask(labels=["animal", "bird"]).label == "bird"
    outside = ask(labels=["bird", "submarine", "car"], top=5)
    assert (outside.scoring, len(outside.top)) == ("name", 3)


def test_unseen_labels_are_ranked_as_zero_shot_clip_ranks_them(model, fit, photos):
    zero_shot, labels = fit(tree=model.tree), ["indoors", "outdoors", "at night"]
    ours, theirs = (
        [entry.probability for r in m.predict(photos / "test", labels, top=3) for entry in r.top]
        for m in (model, zero_shot)
    )
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_hedging_climbs_where_the_leaf_is_unsure(fit, tmp_path):
    for name, colour in (("dog/beagle", 0), ("dog/boxer", 0), ("car", 4)):
        (tmp_path / name).mkdir(parents=True)
        for index in range(25):
            scene(COLOURS[colour], (len(name), index + 100)).save(tmp_path / name / f"{index}.png")
    model = fit(tmp_path)
    dogs, cars = ([scene(COLOURS[colour], index) for index in range(20)] for colour in (0, 4))
    assert sum(result.label == "dog" for result in model.predict(dogs, accuracy=0.95)) >= 15
    assert {result.label for result in model.predict(cars, accuracy=0.95)} == {"car"}
    with pytest.raises(ValueError, match="at least 99 calibration images"):
        model.predict(dogs, accuracy=0.99)


def test_every_kind_of_input_alone_and_in_a_batch(model, owl, photos):
    image, preprocessing = Image.open(owl), model.classifier.backbones[0].preprocessing
    tensor = torch.tensor(np.asarray(image)).permute(2, 0, 1)
    inputs = [str(owl), image, np.asarray(image), tensor, tensor / 255, tensor[None]]
    inputs.append(preprocessing.normalize([preprocessing.pixels(owl)], torch.device("cpu")))
    (expected,) = model.predict(owl, labels=["x", "y"])
    results = [model.predict(x, labels=["x", "y"])[0] for x in inputs] + model.predict([inputs, photos], ["x", "y"])[:7]
    assert [(r.label, r.probability) for r in results] == [
        (expected.label, pytest.approx(expected.probability, abs=1e-4))
    ] * 14


def test_labels_are_encoded_once_and_images_read_lazily(saved, owl, monkeypatch):
    model, calls, taken = protect.load(saved), [], []
    by_name = model.classifier.by_name
    monkeypatch.setattr(model.classifier, "by_name", lambda labels: calls.append(labels) or by_name(labels))
    for top in (1, 2):
        model.predict(owl, ["x", "y"], top=top)
    next(model.stream(taken.append(index) or owl for index in range(10_000)))
    assert len(calls) == 1
    assert len(taken) < 200


def test_a_new_process_offline_without_the_training_data(tiny, tmp_path, capsys):
    write_photos(tmp_path / "photos", ["bird/Águila", "猫", "=1+1"], 3)
    shutil.copy(tmp_path / "photos/猫/0.png", tmp_path / "a.png")
    command(capsys, "fit", tmp_path / "photos", "--out", tmp_path / "model", "--backbone", tiny)
    shutil.rmtree(tmp_path / "photos")
    arguments = ["predict", tmp_path / "model", tmp_path / "a.png", "--format", "csv", "--top", 3]
    done = run(
        sys.executable, "-m", "protect", *arguments, LC_ALL="C", HF_HUB_OFFLINE=1, PROTECT_CACHE=tmp_path / "none"
    )
    assert not done.stderr
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert rows[0]["label"] == "猫"
    assert {row["path"] for row in rows} == {"猫", "bird > Águila", "'=1+1"}


def test_predict_reports_an_unreadable_image_and_goes_on(saved, owl, tmp_path, capsys):
    (tmp_path / "bad.jpg").write_text("no image")
    output = command(
        capsys, "predict", saved, tmp_path / "bad.jpg", owl, "--format", "jsonl", "--labels", "owl", "ufo", code=1
    )
    assert "bad.jpg" in output.err
    assert "scored by name, because 'ufo'" in output.err
    row = json.loads(output.out)
    assert (row["image"], row["scoring"], set(row)) == (
        str(owl),
        "name",
        {"image", "label", "path", "probability", "scoring", "familiar"},
    )


def test_evaluate_never_drops_an_image_silently(saved, photos, tmp_path, capsys):
    shutil.copytree(photos / "test", tmp_path / "test")
    picture(COLOURS[0], 0).save(tmp_path / "test/animal/some.png")
    metrics = json.loads(command(capsys, "evaluate", saved, tmp_path / "test", "--json").out)
    assert (metrics["images"], metrics["images_without_leaf"], len(metrics["by_depth"])) == (36, 1, 3)
    assert "1 images are labelled only with an inner node" in command(capsys, "evaluate", saved, tmp_path / "test").out
    (tmp_path / "test/tree/bad.png").write_text("no image")
    assert "bad.png" in command(capsys, "evaluate", saved, tmp_path / "test", code=1).err


def test_one_evaluation_leaves_nothing_for_the_next(model, saved, photos, tmp_path):
    write_photos(tmp_path, ["car", "dog"], 3, seed=5)
    model.evaluate(photos / "test")
    assert model.evaluate(tmp_path) == protect.load(saved, settings={"MODEL.PRECISION": "fp32"}).evaluate(tmp_path)


def test_a_tree_alone_makes_a_zero_shot_model_that_can_be_calibrated(tiny, data_root, photos, owl, tmp_path, capsys):
    command(capsys, "fit", "--tree", data_root / "tree.txt", "--out", tmp_path / "zero", "--backbone", tiny)
    assert "protect calibrate" in command(capsys, "predict", tmp_path / "zero", owl, "--accuracy", 0.9, code=1).err
    command(capsys, "calibrate", tmp_path / "zero", photos / "train", "--out", tmp_path / "sure")
    assert str(owl) in command(capsys, "predict", tmp_path / "sure", owl, "--accuracy", 0.9).out


@pytest.mark.parametrize("trainer", [None, "CoOp_ProTeCt"])
def test_images_with_only_an_inner_label_train_the_levels_above(fit, data_root, tmp_path, trainer):
    write_photos(tmp_path, ["mammal", "car", "bird", "tree"], 5)
    model = fit(tmp_path, data_root / "tree.txt", trainer=trainer)
    assert [model.predict(picture(COLOURS[index], 9), depth=2)[0].label for index in range(4)] == [
        "mammal",
        "car",
        "bird",
        "tree",
    ]


def test_another_trainer_is_calibrated_on_the_images_left_over(fit, tmp_path):
    model = fit(write_photos(tmp_path, TAXONOMY, 12, draw=scene), trainer="DAPT", shots=2)
    assert int(model.photos.is_fitted_on.sum()) == 12
    assert len(model.calibration.risks) > 19


def test_an_unreadable_calibration_image_is_named_before_training(fit, tmp_path, capsys):
    write_photos(tmp_path, ["dog", "car"], 3)
    items = place_in_tree(labelled := read_labelled(tmp_path), tree_of_labels(labelled))
    spare = next(item for item in items if item not in pick_shots(items, 2, random.Random(1)))
    Path(spare.impath).write_text("no image")
    with pytest.raises(ValueError, match=spare.impath):
        fit(tmp_path, trainer="CoOp", shots=2)
    assert "Finish training" not in capsys.readouterr().err


def test_a_model_that_cannot_be_saved_where_asked_is_not_lost(tiny, photos, owl, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "file").touch()
    output = command(capsys, "fit", photos / "train", "--out", tmp_path / "file/model", "--backbone", tiny, code=1)
    (refuge,) = tmp_path.glob("protect-model-*")
    assert f"saved in {refuge} instead" in output.err
    assert protect.load(refuge).predict(owl)[0].label == "owl"


def test_mistakes_get_one_message(saved, photos, owl, data_root, tmp_path, capsys):
    write_photos(tmp_path / "typo", ["owls", "dog"], 1)
    (tmp_path / "list.csv").write_text(f"path,label\n{owl},owl\n\nabsent.jpg,owl\n")
    (tmp_path / "twins.txt").write_text("owl | a bird\ndog | A bird\n")
    out = ["--out", tmp_path / "model"]
    for arguments, message in [
        (["fit", photos / "train", "--out", saved], "already holds a model"),
        (["fit", photos / "train", "--out", tmp_path / "typo", "--force"], "is no model"),
        (["fit", photos, *out], "splits rather than classes"),
        (["fit", *out], "nothing to fit"),
        (["fit", "--tree", tmp_path / "twins.txt", *out], "same prompt text"),
        (
            ["fit", tmp_path / "typo", "--tree", data_root / "tree.txt", *out],
            "'owls' is not in the tree. The nearest is 'owl'",
        ),
        (["fit", tmp_path / "typo", "--tree", tmp_path / "absent.csv", *out], "absent.csv: No such file"),
        (["fit", tmp_path / "list.csv", *out], "line 4: there is no image"),
        (["evaluate", saved, owl.parent], "in no class folder"),
        (["evaluate", saved, photos / "test", "--report", tmp_path / "list.csv"], "is not a report"),
        (["predict", saved, saved], "no images in"),
        (["predict", saved, owl, "--under", "birds"], "nearest is 'bird'"),
        (["predict", saved, owl, "--accuracy", 95], "between 0 and 1"),
        (["predict", saved, owl, "--accuracy", 0.9, "--under", "bird"], "whole tree"),
        (["predict", tmp_path, owl], "no model in"),
    ]:
        (line,) = command(capsys, *arguments, code=1).err.splitlines()
        assert message in line
    assert not (tmp_path / "model").exists()


def test_a_damaged_or_newer_model_is_refused(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "m")
    (tmp_path / "m/model.safetensors").write_bytes((saved / "model.safetensors").read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match="is damaged"):
        protect.load(tmp_path / "m")
    (tmp_path / "m/model.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="newer release"):
        protect.load(tmp_path / "m")


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        ("settings", "TRAINER.NAME", None, "must be text"),
        ("settings", "TRAINER.COOP.N_CTX", "many", "N_CTX takes a value of type int"),
        ("preprocessing", "mean", [0.5], "three numbers each"),
        ("preprocessing", "resize_mode", "widest", "cannot be resized by 'bicubic' and 'widest'"),
        ("calibration", "temperature", 0, "temperature above 0"),
        ("calibration", "risks", None, "Cannot open the model"),
    ],
)
def test_an_edited_description_gets_one_message(tiny, owl, tmp_path, capsys, section, key, value, message):
    folder = shutil.copytree(FIXTURES / "format_1/CoOp_ProTeCt", tmp_path / "model")
    description = json.loads((folder / "model.json").read_text())
    description[section][key] = value
    (folder / "model.json").write_text(json.dumps(description))
    (line,) = command(capsys, "predict", folder, owl, "--backbone", tiny, code=1).err.splitlines()
    assert message in line


def test_weights_replaced_in_their_folder_are_read_again(photos, tmp_path):
    protect.fit(photos / "train", backbone=str(write_backbone(tmp_path / "backbone"))).save(tmp_path / "model")
    write_backbone(tmp_path / "backbone", seed=1)
    with pytest.raises(ValueError, match="trained on other weights"):
        protect.load(tmp_path / "model")


def test_a_model_is_refused_on_other_backbone_weights(saved, tmp_path):
    with pytest.raises(ValueError, match="trained on other weights"):
        protect.load(saved, settings={"MODEL.BACKBONE.NAME": write_backbone(tmp_path, seed=1)})


@pytest.mark.parametrize("classes", [["dog", "car"], ["dog"]])
def test_one_image_a_class_and_copies_of_it(fit, data_root, tmp_path, classes):
    write_photos(tmp_path, classes, 1)
    for copies in (0, 30):
        for index in range(copies):
            shutil.copy(tmp_path / "dog/0.png", tmp_path / f"dog/copy{index}.png")
        (result,) = fit(tmp_path, data_root / "tree.txt").predict(tmp_path / "dog/0.png")
        assert result.label == "dog"


def test_an_upstream_checkpoint_predicts(tiny, backbone, owl, tmp_path, capsys):
    words = backbone.text.embed(backbone.tokenizer.encode("a photo of a"))
    torch.save({"state_dict": {"ctx": words, "token_prefix": words}}, tmp_path / "model.pth.tar-50")
    protect.fit(tree=Tree.flat(["owl", "dog"]), backbone=tiny, trainer="ZeroshotCLIP").save(tmp_path / "zero")
    assert "--trainer, --backbone" in command(capsys, "predict", tmp_path, owl, code=1).err
    theirs = command(
        capsys, "predict", tmp_path, owl, "--trainer", "CoOp", "--backbone", tiny, "--labels", "owl", "dog"
    )
    assert theirs.out == command(capsys, "predict", tmp_path / "zero", owl).out


@pytest.mark.parametrize("name", ["CoOp_ProTeCt", "KernelHead", "LoRAHead"])
@pytest.mark.parametrize("version", [1, 2])
def test_models_of_each_format_version_still_open(tiny, name, version, tmp_path):
    """The fixtures are never regenerated: they stand for what users have on disk."""
    folder, settings = FIXTURES / f"format_{version}", {"MODEL.BACKBONE.NAME": tiny, "MODEL.PRECISION": "fp32"}
    opened = protect.load(folder / name, settings=settings)
    opened.save(tmp_path)
    for model in (opened, protect.load(tmp_path, settings=settings)):
        assert len(model.photos or ()) == (30 if version > 1 else 0)
        for question in json.loads((folder / name / "answers.json").read_text()):
            (result,) = model.predict(folder / "picture.png", top=9, **question["options"])
            answers = {entry.label: entry.probability for entry in result.top}
            assert answers == pytest.approx(question["answers"], abs=1e-3)


def test_the_cache_is_listed_and_cleared(fit, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PROTECT_CACHE", str(tmp_path))
    fit(photos / "train", shots=1)
    assert "embedding-and-blocks" in command(capsys, "cache", "list").out
    command(capsys, "cache", "clear")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]

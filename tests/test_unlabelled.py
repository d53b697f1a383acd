"""`fit --unlabelled`: fewer errors from photos without labels, and no flattery."""

import shutil

import pytest
import torch

import protect
from protect import unlabelled
from protect.classifier.collection import Collection
from protect.cli import main
from tests import world
from tests.world import photo, write


@pytest.fixture(scope="module")
def knowing(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield world.knowing_backbone(tmp_path_factory.mktemp("knowing"), monkeypatch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for name, count, first in (("train", 3, 0), ("others", 40, 100), ("test", 40, 1000)):
        write(folder / name, count, first)
    return folder


@pytest.fixture(scope="module")
def fit(knowing, folder):
    return lambda **options: protect.fit(folder / "train", backbone=knowing, **options)


@pytest.fixture(scope="module")
def model(fit, folder):
    return fit(unlabelled=folder / "others")


def accuracy(model, folder):
    return model.evaluate(folder / "test")["leaf_accuracy"]


def test_they_help_and_the_promise_holds(model, fit, folder):
    metrics = model.evaluate(folder / "test")
    assert metrics["leaf_accuracy"] > accuracy(fit(), folder) + 3
    assert not any(row["missed"] for row in metrics["promises"])
    assert model.outlook.photos == len(model.photos) == 48  # guesses neither calibrate nor count as labels


def test_a_fold_does_not_learn_the_labels_that_it_withholds(model):
    """With the labels shuffled there is nothing to find, unless a withheld one comes back through a guess."""
    photos = model.photos
    order = torch.randperm(len(photos), generator=torch.Generator().manual_seed(0))
    shuffled = Collection(
        type(photos)(**vars(photos) | {"targets": photos.targets[order]}), model.tree, model.classifier.layout
    )
    assert model.classifier.recipe.learner(shuffled).cross_validate().is_right.float().mean() < 0.2


def test_more_frames_of_the_training_scenes_do_not_make_new_photos_look_strange(fit, folder, tmp_path):
    frames = fit(unlabelled=write(tmp_path, 3, burst=6))
    plain, nearest = fit().calibration.familiarity, 2
    assert frames.calibration.familiarity.means[nearest] < plain.means[nearest] + plain.spreads[nearest] / 2
    assert sum(not answer.familiar for answer in frames.predict(folder / "test")) < 0.05 * 640


def test_strangers_among_them_stay_strangers(fit, folder):
    model = fit(unlabelled=[folder / "others", *(photo("snake", scene) for scene in range(100))])
    assert not any(answer.familiar for answer in model.predict([photo("snake", scene) for scene in range(200, 220)]))


def test_a_saved_model_remembers_them_when_it_is_updated(model, folder, tmp_path):
    model.save(tmp_path / "model")
    renamed = protect.load(tmp_path / "model").update(rename={"dog": "hound"})
    assert renamed.classifier.head.leaves.photos == pytest.approx(model.classifier.head.leaves.photos)
    assert renamed.classifier.head.leaves.photos.sum() > 2 * 48
    assert len(model.suggest(folder / "others", 5)) == 5


def test_the_command_passes_over_labelled_and_broken_ones_and_takes_a_sample(
    knowing, folder, tmp_path, capsys, monkeypatch
):
    mixed = shutil.copytree(folder / "train", write(tmp_path / "mixed", 1, 100), dirs_exist_ok=True)
    (mixed / "broken.jpg").write_text("no picture")
    command = ["fit", str(folder / "train"), "--backbone", knowing, "--out", str(tmp_path / "model"), "--force"]
    assert main([*command, "--unlabelled", str(mixed)]) == 0
    said = capsys.readouterr().err
    assert "Learning from 16 unlabelled" in said
    assert "broken.jpg" in said
    monkeypatch.setattr(unlabelled, "MOST_UNLABELLED", 30)
    assert main([*command, "--unlabelled", str(folder / "others"), "--unlabelled", str(folder / "test")]) == 0
    assert "Learning from 30 unlabelled" in capsys.readouterr().err


def test_refusals(fit, knowing, folder, tmp_path):
    with pytest.raises(ValueError, match="for the presets"):
        fit(unlabelled=folder / "others", trainer="CoOp")
    with pytest.raises(ValueError, match="beside some labelled"):
        protect.fit(tree=fit().tree, backbone=knowing, unlabelled=folder / "others")
    with pytest.raises(ValueError, match="no images in"):
        fit(unlabelled=tmp_path)
    with pytest.raises(FileNotFoundError, match="mispelt"):
        fit(unlabelled=tmp_path / "mispelt")

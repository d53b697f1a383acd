"""inspect, suggest, update and sorting."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

import protect
from protect.classifier import inspection, suggestion
from protect.classifier.photos import Role
from protect.classifier.prediction import Prediction
from protect.classifier.preset import HeadClassifier
from protect.hierarchy.building import tree_from_paths
from protect.hierarchy.editing import TreeEditor
from tests.support import COLOURS, FIXTURES, TAXONOMY, picture, scene, write_photos
from tests.test_own_data import command


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    """Of all the classes but `tree`. Its photos are gone."""
    folder = tmp_path_factory.mktemp("living")
    protect.fit(write_photos(folder / "photos", TAXONOMY[:5], 6), backbone=tiny).save(folder / "model")
    shutil.rmtree(folder / "photos")
    return folder / "model"


@pytest.fixture(scope="module")
def model(saved):
    return protect.load(saved)


def answers(model, colours):
    return [" > ".join(result.path) for result in model.predict([picture(COLOURS[index], 99) for index in colours])]


def test_inspect_names_each_kind_of_problem(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(inspection, "ROWS", 16)
    monkeypatch.chdir(tmp_path)
    write_photos(Path("p"), ["dog", "cat", "owl", "goose"], 14, draw=scene)
    write_photos(Path("other"), ["dog"], 3, seed=1, draw=scene)
    for name, count in (("twin", 14), ("rare", 2)):
        Path("p", name).mkdir()
        for index in range(count):
            scene(COLOURS[3 if name == "twin" else 4], (7, count, index)).save(f"p/{name}/{index}.png")
    shutil.move("p/dog/0.png", "p/owl/misfiled.png")
    shutil.copy("p/cat/1.png", "p/cat/copy.png")
    shutil.copy("p/goose/2.png", "p/twin/both.png")
    Image.open("p/cat/3.png").save("other/dog/saved-again.bmp")

    arguments = "inspect", "p", "--against", "other", "--backbone", tiny
    found = json.loads(command(capsys, *arguments, "--json").out)
    assert [found["misfiled"][0][key] for key in ("image", "label", "likelier")] == ["p/owl/misfiled.png", "owl", "dog"]
    assert found["copies"] == [["p/cat/1.png", "p/cat/copy.png"]]
    assert [[photo["label"] for photo in group] for group in found["two_labels"]] == [["goose", "twin"]]
    assert found["shared"][0] == {"image": "p/cat/3.png", "other": "other/dog/saved-again.bmp", "is_copy": True}
    assert [thin["label"] for thin in found["thin"]] == ["rare"]
    assert [pair["labels"] for pair in found["confused"]] == [["goose", "twin"]]
    assert "p/owl/misfiled.png: owl, but likelier dog" in command(capsys, *arguments, "--report", "r.html").out
    assert 'alt="other/dog/saved-again.bmp"' in Path("r.html").read_text()


def test_inspect_tells_a_burst_and_a_stranger_from_a_misfiled_photo(tiny):
    pairs = [(scene(COLOURS[label], (label, index)), f"c{label}") for label in (0, 1, 5) for index in range(25)]
    assert not protect.inspect(pairs, backbone=tiny).misfiled
    frame = Image.blend(pairs[0][0], scene(COLOURS[0], 1000), 0.25)
    found = protect.inspect([*pairs, (frame, "c0"), (picture(COLOURS[3], 0), "c1")], backbone=tiny)
    assert any({"<row 0>", "<row 75>"} <= set(burst) for burst in found.bursts)
    assert ([photo.image for photo in found.outliers], found.misfiled, found.copies) == (["<row 76>"], [], [])


@pytest.mark.parametrize("count", [1, 2])
def test_inspect_accuses_no_photo_on_a_name_alone(tiny, tmp_path, count):
    found = protect.inspect(write_photos(tmp_path, TAXONOMY, count), backbone=tiny)
    assert (found.misfiled, len(found.thin)) == ([], 6)


def test_suggestions_are_unsure_varied_and_new(tiny, monkeypatch):
    known = [(scene(COLOURS[label], (label, index)), f"c{label}") for label in (0, 2, 4) for index in range(8)]
    model = protect.fit(known, backbone=tiny)
    easy = [scene(COLOURS[label], (label, index + 50)) for label in (0, 2, 4) for index in range(4)]
    between = [
        Image.blend(known[a][0], known[b][0], 0.5 + step / 200) for a, b in ((0, 8), (9, 16)) for step in range(5)
    ]
    chosen = [entry.index for entry in model.suggest([*between, *easy], 2)]
    assert sorted(index // 5 for index in chosen) == [0, 1]
    assert [entry.index for entry in model.suggest([known[0][0], easy[0], easy[0], b"no image"], 9)] == [1]
    with pytest.raises(ValueError, match="new to the model"):
        model.suggest(known[0][0])
    monkeypatch.setattr(suggestion, "CANDIDATES", 5)
    assert len({entry.index for entry in model.suggest([*between, *easy], 5)}) == 5


def test_unfamiliar_photos_take_only_a_share_of_the_suggestions():
    weights, familiar = torch.arange(10.0, 0, -1), [False] * 5 + [True] * 5
    assert suggestion._covering(torch.eye(10), torch.zeros(10), weights, familiar, 5) == [0, 5, 6, 7, 8]
    assert len(suggestion._covering(torch.eye(10), torch.zeros(10), weights, familiar, 10)) == 10


@pytest.mark.parametrize("name", ["next.csv", "lists/next.xlsx"])
def test_the_suggested_list_is_read_back(saved, tiny, tmp_path, capsys, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_photos(Path("=new"), TAXONOMY[:5], 2, seed=3)
    command(capsys, "suggest", saved, "=new", "--count", 8, "--out", name)
    assert "your corrections" in command(capsys, "suggest", saved, "=new", "--out", name, code=1).err
    assert "Added 8 photos" in command(capsys, "update", saved, name, "--out", "updated").err
    assert "Read 8 images" in command(capsys, "fit", name, "--out", "fitted", "--backbone", tiny).err
    rows = list(csv.DictReader(command(capsys, "suggest", "updated", "=new").out.splitlines()))
    assert [row["label"] for row in rows] == [Path(row["path"]).parent.name for row in rows]
    assert len(rows) == 2


def test_update_is_fitting_afresh_without_the_old_photos(model, tiny, photos, tmp_path, monkeypatch, capsys):
    shutil.copytree(photos / "train/tree", tmp_path / "tree")
    fits, fit = [], HeadClassifier.fit
    monkeypatch.setattr(HeadClassifier, "fit", staticmethod(lambda *given: fits.append(1) or fit(*given)))
    updated = model.update(tmp_path)
    assert (len(fits), len(model.classes)) == (1, 5)
    assert "Expected accuracy" in capsys.readouterr().err
    afresh = protect.fit(photos / "train", backbone=tiny)
    columns = [updated.classes.index(name) for name in afresh.classes]
    ours, theirs = (m.predict_proba(photos / "test", known=True) for m in (updated, afresh))
    assert ours[:, columns] == pytest.approx(theirs, abs=0.05)


def test_update_edits_the_models_own_tree(saved, tmp_path, capsys):
    (tmp_path / "new/bird/parrot").mkdir(parents=True)
    for index in range(4):
        picture(COLOURS[5], index).save(tmp_path / f"new/bird/parrot/{index}.png")
    edits = (
        "--rename",
        "dog",
        "hound",
        "--rename",
        "cat",
        "bird > pets > cat",
        "--rename",
        "animal",
        "fauna",
        "--drop",
        "car",
    )
    told = command(capsys, "update", saved, tmp_path / "new", *edits, "--out", tmp_path / "m").err
    assert "moved 1 (cat); dropped 1 (car); added 1 (fauna > bird > parrot)" in told
    updated = protect.load(tmp_path / "m")
    assert answers(updated, (0, 1, 5)) == [
        "fauna > mammal > hound",
        "fauna > bird > pets > cat",
        "fauna > bird > parrot",
    ]
    assert ("vehicle" in updated.tree.names, len(updated.photos)) == (False, 28)


@pytest.mark.parametrize("with_tree", [False, True])
def test_a_class_renamed_to_another_is_merged_with_it(model, with_tree):
    tree = tree_from_paths(path.split("/") for path in TAXONOMY[1:5]) if with_tree else None
    merged = model.update(tree=tree, rename={"dog": "cat"})
    assert (answers(merged, (0, 1)), len(merged.photos)) == (["animal > mammal > cat"] * 2, 30)


def test_a_prompt_text_follows_its_class():
    old = tree_from_paths([("men", "boot"), ("women", "boot"), ("hat",)])
    old.texts[old.find("hat")] = "a thing for the head"
    new = TreeEditor(old, {"men > boot": "clog", "hat": "cap"}, ()).changes.new
    assert new.leaf_texts == ["clog, a type of men", "boot, a type of women", "a thing for the head"]


def test_a_photo_given_again_is_corrected(model, photos, capsys):
    dogs = sorted((photos / "train/animal/mammal/dog").iterdir())
    updated = model.update([(path, "wolf") for path in dogs] + [(photos / "train/vehicle/car/0.png", "car")])
    assert "Added 0 photos, and corrected the labels of 6" in capsys.readouterr().err
    assert (answers(updated, [0]), len(updated.photos)) == (["wolf"], 30)


def test_a_zero_shot_model_learns_from_its_first_photos(tiny, model, photos):
    assert answers(protect.fit(tree=model.tree, backbone=tiny).update(photos / "train"), [4, 5]) == [
        "vehicle > car",
        "tree",
    ]


def test_unknown_classes_can_be_passed_over(model, photos):
    assert model.update(photos / "test", reading=protect.Reading(skip_unknown=True)).classes == model.classes


def test_a_tuned_tower_is_kept_and_a_photo_that_tuned_it_is_never_scored(tiny, photos):
    best = protect.fit(photos / "train", backbone=tiny, preset="best")
    updated = best.update(photos / "train").update(photos / "test")
    assert updated.embed(photos / "test") == pytest.approx(best.embed(photos / "test"))
    assert (updated.photos.roles == Role.SEEN).sum() == (best.photos.roles == Role.SEEN).sum() > 0


@pytest.mark.parametrize("name", ["CoOp_ProTeCt", "KernelHead"])
def test_old_models_suggest_and_change_their_classes(tiny, photos, name):
    old = protect.load(FIXTURES / "format_1" / name, settings={"MODEL.BACKBONE.NAME": tiny})
    assert len({entry.image for entry in old.suggest(photos / "test", 4)}) == 4
    assert "other" in old.update(rename={old.classes[0]: "other"}).classes


def test_update_says_what_it_cannot_do(saved, tiny, photos, tmp_path, capsys):
    shutil.copytree(saved, tmp_path / "bare", ignore=shutil.ignore_patterns("photos.*"))
    write_photos(tmp_path / "moved", ["vehicle/owl"], 1)
    (tmp_path / "typo.csv").write_text(f"path,label\n{tmp_path}/moved/vehicle/owl/0.png,snow gose\n")
    old, out = FIXTURES / "format_1", ["--backbone", tiny, "--out", tmp_path / "out"]
    for arguments, message in [
        ([tmp_path / "bare", photos / "test"], "no memory of its photos"),
        ([old / "KernelHead", photos / "test"], "format 1"),
        ([old / "CoOp_ProTeCt", photos / "test"], "this one is CoOp_ProTeCt's"),
        ([saved, photos / "test", "--tree", "wordnet"], "takes a tree file"),
        ([saved], "nothing to update"),
        ([saved, tmp_path / "typo.csv"], "much like 'snow_goose'"),
        ([saved, tmp_path / "moved"], "add --rename 'animal > bird > owl' 'vehicle > owl'"),
        ([saved, photos / "test", "--rename", "owl", "hawk"], "under its new name"),
        ([saved, "--drop", "animal"], "two classes or more"),
        ([saved, "--drop", "animal", "--drop", "car"], "drop every class"),
        ([saved, "--drop", "owls"], "nearest is 'owl'"),
        ([saved, "--rename", "owl", " "], "has no name"),
    ]:
        assert message in command(capsys, "update", *arguments, *out, code=1).err
    assert not (tmp_path / "out").exists()
    assert "protect calibrate" in command(capsys, "update", tmp_path / "bare", "--rename", "owl", "hawk", *out).err
    assert answers(protect.load(tmp_path / "out"), [2]) == ["animal > bird > hawk"]


@pytest.mark.parametrize("link", [[], ["--link"]], ids=["copies", "links"])
def test_sorting_never_moves_or_overwrites(saved, tmp_path, capsys, link):
    for seed in (5, 6):
        write_photos(tmp_path / f"in/{seed}", ["x"], 1, seed)
    dogs = tmp_path / "out/animal/mammal/dog"
    dogs.mkdir(parents=True)
    (dogs / "0.png").write_text("mine")
    for _ in range(2):
        command(capsys, "predict", saved, tmp_path / "in", "--sort-into", tmp_path / "out", *link)
    originals = [path.read_bytes() for path in sorted(tmp_path.glob("in/*/x/*"))]
    assert [path.read_bytes() for path in sorted(dogs.iterdir())] == [*originals, b"mine"]
    assert (dogs / "0 (2).png").is_symlink() == bool(link)
    assert "sorted again" in command(capsys, "predict", saved, tmp_path, "--sort-into", tmp_path / "out", code=1).err


def test_sorting_stays_inside_its_folder(tmp_path):
    picture(COLOURS[0], 0).save(photo := tmp_path / "a.png")
    answer, out = Prediction("x", ["x"], 1.0, str(photo), "tree", []), tmp_path / "deep/out"
    names = ["..", "../up", str(tmp_path / "absolute"), "C:\\x", "NUL", "_unsure", "猫" * 300, "猫" * 299]
    placed = protect.sort_into([replace(answer, path=[name]) for name in names], out)
    assert ({path.parent.parent for path in placed}, len(set(placed))) == ({out}, len(names))
    others = protect.sort_into([replace(answer, path=[]), replace(answer, familiar=False)], out)
    assert [path.parent.name for path in others] == ["_unsure", "_unfamiliar"]
    assert not set(others) & set(placed)
    (out / "x").symlink_to(tmp_path / "deep")
    with pytest.raises(ValueError, match="leads out"):
        protect.sort_into([answer], out)

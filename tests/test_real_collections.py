"""`fit` on collections as people have them: uneven, in bursts, with new names and with strangers."""

import json
import shutil

import pytest
import torch

import protect
from protect.classifier import regression
from protect.classifier.collection import Collection
from protect.cli import main
from protect.hierarchy.building import tree_from_paths
from tests import world
from tests.world import LEAVES, photo, write


@pytest.fixture(scope="module")
def knowing(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield world.knowing_backbone(tmp_path_factory.mktemp("knowing"), monkeypatch)


@pytest.fixture(scope="module")
def fit(knowing):
    return lambda *arguments, **options: protect.fit(*arguments, backbone=knowing, **options)


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return write(tmp_path_factory.mktemp("train"), 16)


@pytest.fixture(scope="module")
def held_out(tmp_path_factory):
    return write(tmp_path_factory.mktemp("held-out"), 40, first_scene=1000)


@pytest.fixture(scope="module")
def model(fit, train):
    return fit(train)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    model.save(folder := tmp_path_factory.mktemp("saved") / "model")
    return folder


def tree_of(paths):
    return tree_from_paths(path.split("/") for path in paths)


def reached(metrics):
    return {row["promised"]: row["accuracy"] for row in metrics["promises"]}


def found(model, name, label=None):
    """The percentage of a class's photos that get its leaf."""
    answers = model.predict([photo(name, scene) for scene in range(1000, 1040)])
    return 2.5 * sum(answer.label == (label or name) and answer.familiar for answer in answers)


def test_photos_help_and_the_expected_accuracy_is_near_the_true_one(model, held_out):
    metrics = model.evaluate(held_out)
    assert metrics["zero_shot"]["leaf_accuracy"] + 10 < metrics["leaf_accuracy"] < 95
    assert model.outlook.accuracy == pytest.approx(metrics["leaf_accuracy"], abs=5)
    assert "Weakest" in model.describe_calibration()
    assert all(accuracy > promise - 1.5 for promise, accuracy in reached(metrics).items())


@pytest.mark.parametrize("kind", ["bursts", "copies", "groups"])
def test_the_promise_holds_on_photos_that_are_not_independent(fit, held_out, tmp_path, kind):
    source = folder = write(tmp_path / "photos", 8, burst=1 if kind == "copies" else 3)
    if kind == "copies":
        for path in list(folder.rglob("*.png")):
            shutil.copy(path, path.with_stem(f"{path.stem} copy"))
    elif kind == "groups":
        rows = (f"{path},{path.parent.name},visit {int(path.stem[0]) // 2}\n" for path in folder.rglob("*.png"))
        (source := tmp_path / "list.csv").write_text("path,label,group\n" + "".join(rows))
    model = fit(source, tree_of(LEAVES))
    metrics = model.evaluate(held_out)
    assert metrics["leaf_accuracy"] < 90
    assert reached(metrics)[95] > 94
    assert model.outlook.accuracy < metrics["leaf_accuracy"] + 5
    assert model.calibration.independent <= 16 * (4 if kind == "groups" else 8) + 0.01


def test_every_class_calibrates_where_only_some_photos_are_held_out(model, fit, train, monkeypatch):
    monkeypatch.setattr(regression, "MAX_LANDMARKS", 64)
    collection = Collection(model.photos, model.tree, model.classifier.layout)
    held_out = model.classifier.recipe.learner(collection).cross_validate(enough=16)
    assert sorted(held_out.labels.tolist()) == list(range(16))


def test_more_photos_keep_helping_past_the_landmarks(fit, train, held_out, monkeypatch):
    monkeypatch.setattr(regression, "MAX_LANDMARKS", 64)
    few, many = (fit(train, shots=shots).evaluate(held_out)["leaf_accuracy"] for shots in (4, 16))
    assert many > few + 3


def test_classes_with_many_photos_do_not_swallow_the_others(fit, held_out, tmp_path):
    even = fit(write(tmp_path / "even", 4)).evaluate(held_out)
    uneven = write(tmp_path / "uneven", {path: 64 if path.endswith("a") else 4 for path in LEAVES})
    metrics = fit(uneven).evaluate(held_out)
    assert metrics["leaf_accuracy"] > max(even["leaf_accuracy"] - 1, metrics["zero_shot"]["leaf_accuracy"])
    assert not any(row["missed"] for row in metrics["promises"])
    common = [
        sum(answer.label.endswith("a") for answer in fit(uneven, class_prior=prior).predict(held_out))
        for prior in ("even", "training")
    ]
    assert common[0] < 200 < common[1]  # of which 160 are


@pytest.mark.parametrize("lions", [0, 1])
def test_a_class_with_one_photo_or_none_is_found(fit, tmp_path, lions):
    counts = {"cat/cat a": 16, "dog/dog a": 16, "pear/pear a": lions}
    tree = tree_of(counts)
    assert found(fit(write(tmp_path, counts), tree), "pear a") > 0.75 * found(fit(tree=tree), "pear a") > 60


def test_leaves_without_photos_take_few_from_their_neighbours(model, fit, train, held_out):
    larger = fit(train, tree_of([*LEAVES, "apple/apple a organic", "cat/cat b organic"]))
    assert larger.evaluate(held_out)["leaf_accuracy"] > model.evaluate(held_out)["leaf_accuracy"] - 3


def test_names_that_are_only_ids_do_not_mislead(fit, tmp_path):
    for split, count, first in (("train", 2, 0), ("test", 10, 1000)):
        for index, path in enumerate(LEAVES):
            write(tmp_path / "named", {path: count}, first)
            (tmp_path / split).mkdir(exist_ok=True)
            (tmp_path / "named" / path).rename(tmp_path / split / f"sku{index}")
    model = fit(tmp_path / "train")
    assert model.classifier.head.leaves.text.norm(dim=-1).max() < 0.3 * model.classifier.backbones[0].logit_scale
    assert model.evaluate(tmp_path / "test")["leaf_accuracy"] > 30  # where chance is 6


def test_a_renamed_and_a_moved_leaf_keep_their_training_and_calibration(model, saved, held_out, tmp_path, capsys):
    paths = [path.replace("apple b", "pink lady").replace("cat/cat a", "pets/cat a") for path in LEAVES]
    (tmp_path / "tree.txt").write_text("\n".join(paths[:-1]))
    with pytest.raises(ValueError, match="--rename 'apple b' 'pink lady'"):
        protect.load(saved, tmp_path / "tree.txt")
    edited = protect.load(saved, tmp_path / "tree.txt", rename={"apple b": "pink lady"})
    said = "Kept 15 leaves; renamed 1 (apple b to pink lady); moved 1 (cat a); dropped 1 (dog d)."
    assert said in capsys.readouterr().err
    assert found(edited, "apple b", "pink lady") > found(model, "apple b") - 20
    assert found(edited, "cat a") > found(model, "cat a") - 10
    assert edited.predict(photo("cat a", 1000, noise=5), accuracy=0.9)[0].path[0] == "pets"
    replaced = protect.load(saved, tmp_path / "tree.txt", drop=["apple b"])
    assert len(replaced.photos) == 14 * 16


def test_a_model_without_its_photos_keeps_each_leafs_row(model, saved, tmp_path, capsys):
    (shutil.copytree(saved, tmp_path / "model") / "photos.safetensors").unlink()
    paths = [path.replace("apple b", "pink lady") for path in reversed(LEAVES)]
    edited = protect.load(tmp_path / "model", tree_of(paths), rename={"apple b": "pink lady"})
    assert "protect calibrate" in capsys.readouterr().err
    pictures = [photo("apple b", scene) for scene in range(1000, 1020)]
    assert [r.label for r in edited.predict(pictures)] == [
        r.label.replace("apple b", "pink lady") for r in model.predict(pictures)
    ]


def test_a_stranger_is_none_of_these_in_every_format(model, saved, held_out, tmp_path, capsys):
    snakes = model.predict([photo("snake", scene) for scene in range(40)])
    assert not any(result.familiar or result.probability > 0.5 for result in snakes)
    assert sum(not result.familiar for result in model.predict(held_out)) <= 0.02 * 640
    photo("snake", 0).save(tmp_path / "snake.png")
    for options, expected in [
        ([], "none of these (nearest: "),
        (["--accuracy", "0.9"], "anything"),
        (["--format", "csv"], ",tree,false"),
        (["--format", "jsonl"], '"familiar": false'),
    ]:
        assert main(["predict", str(saved), str(tmp_path / "snake.png"), *options]) == 0
        assert expected in capsys.readouterr().out


def test_an_unknown_kind_of_apple_is_an_apple(model):
    def apples(pictures):
        return sum(answer.label == "apple" for answer in model.predict(pictures, accuracy=0.95))

    known = apples(photo(f"apple {letter}", scene) for letter in "abcd" for scene in range(1000, 1010))
    assert apples(photo(f"apple {kind}", 0) for kind in range(40)) > max(2 * known, 10)


@pytest.mark.parametrize(("wrong", "right"), [("cat a", "apple a"), ("cat x", "apple x")], ids=["tree", "name"])
def test_one_label_is_not_certain_for_being_the_only_one(model, wrong, right):
    picture = photo(right, 1000, noise=5)
    (refused,), (accepted,) = model.predict(picture, [wrong]), model.predict(picture, [right])
    assert (refused.label, refused.familiar, refused.probability < 0.5) == (wrong, False, True)
    assert (accepted.familiar, accepted.probability > 0.5) == (True, True)


def test_training_photos_neither_calibrate_nor_flatter(saved, train, held_out, tmp_path, capsys):
    model = protect.load(saved)
    for use in (model.calibrate, model.evaluate):
        with pytest.raises(ValueError, match="was trained on all of these"):
            use(train)
    mixed = shutil.copytree(held_out, shutil.copytree(train, tmp_path / "mixed"), dirs_exist_ok=True)
    metrics = model.evaluate(mixed)
    assert (metrics["images"], metrics["training_photos"]["images"]) == (640, 256)
    assert metrics["leaf_accuracy"] == model.evaluate(held_out)["leaf_accuracy"]
    model.calibrate(write(mixed, 16, burst=2))  # and a second shot of each training scene
    assert 500 < len(model.calibration.risks) <= 640
    assert "Left out" in capsys.readouterr().err


def test_a_missed_promise_is_flagged(saved, tmp_path, capsys):
    for path in LEAVES:
        (tmp_path / path).mkdir(parents=True)
        for scene in range(10):  # each filed under its neighbour's name
            other = LEAVES[LEAVES.index(path) - 1].partition("/")[2]
            photo(other, 2000 + scene).save(tmp_path / path / f"{scene}.png")
    assert main(["evaluate", str(saved), str(tmp_path)]) == 0
    assert "Run `protect calibrate` on photos like them" in capsys.readouterr().out
    assert main(["evaluate", str(saved), str(tmp_path), "--json"]) == 0
    assert all(row["missed"] for row in json.loads(capsys.readouterr().out)["promises"][:2])


@pytest.mark.parametrize("options", [{"preset": "best"}, {"trainer": "CoOp_ProTeCt"}], ids=str)
def test_every_trainer_is_calibrated_without_spare_photos(fit, held_out, tmp_path, options):
    model = fit(write(tmp_path, 10, burst=2), settings={"OPTIM.MAX_STEPS": 40}, **options)
    assert reached(model.evaluate(held_out))[95] > 94
    assert not model.predict(photo("snake", 0))[0].familiar
    torch.testing.assert_close(model.photos.roles.view(-1, 2).diff(), torch.zeros(160, 1, dtype=torch.long))


def test_photos_added_for_being_hard_leave_the_promise_cautious(model, held_out, tmp_path):
    pool = [(path, path.parent.name) for path in sorted(write(tmp_path, 12, first_scene=500).rglob("*.png"))]
    answers = model.predict([path for path, _ in pool])
    hardest = [pair for _, pair in sorted(zip((answer.probability for answer in answers), pool, strict=True))[:32]]
    assert not model.update(pool).outlook.is_lower_bound
    updated = model.update(hardest).update(rename={"dog": "hound"})
    assert updated.outlook.is_lower_bound
    assert updated.calibration.threshold(0.9) > 0.8 > model.calibration.threshold(0.9)
    updated.calibrate([(path, path.parent.name) for path in held_out.rglob("*.png")])
    assert not updated.outlook.is_lower_bound

"""Images that a notebook holds: pairs, pandas, Hugging Face and scikit-learn."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import datasets
import protect
from tests.support import run, write_photos

CLASSES = ["car", "dog", "owl"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flat")
    write_photos(folder / "test", CLASSES, 3, seed=1)
    write_photos(folder / "train", CLASSES, 3)
    return folder


@pytest.fixture(scope="module")
def model(tiny, folder):
    return protect.fit(folder / "train", backbone=tiny)


def files(folder):
    paths = sorted(map(str, folder.glob("*/*")))
    return paths, [Path(path).parent.name for path in paths]


def hugging_face(images, labels):
    features = datasets.Features({"img": datasets.Image(), "label": datasets.ClassLabel(names=CLASSES[::-1])})
    return datasets.Dataset.from_dict({"img": images, "label": labels}, features)


FORMS = {
    "paths": lambda paths, labels: zip(paths, labels, strict=True),
    "bytes": lambda paths, labels: zip((Path(path).read_bytes() for path in paths), labels, strict=True),
    "arrays": lambda paths, labels: zip(np.stack([Image.open(path) for path in paths]), np.array(labels), strict=True),
    "torchvision": lambda paths, _: ImageFolder(Path(paths[0]).parent.parent, ToTensor()),
    "table of paths": lambda paths, labels: pd.DataFrame({"id": 1, "file_name": paths, "Class": labels})[::-1],
    "table of images": lambda paths, labels: pd.DataFrame({"image": map(Image.open, paths), "kind": labels}),
    "dataset of files": lambda paths, labels: hugging_face(paths, labels).with_format("torch"),
    "dataset of images": lambda paths, labels: hugging_face([Image.open(p).copy() for p in paths], labels).shuffle(0),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_what_the_folder_gives(form, tiny, folder, model, tmp_path):
    own = protect.fit(form(*files(folder / "train")), backbone=tiny)
    assert own.classes == CLASSES
    assert own.predict_proba(folder / "test") == pytest.approx(model.predict_proba(folder / "test"), abs=0.02)
    paths, labels = files(folder / "test")
    metrics = own.evaluate(form(paths, labels), report=tmp_path / "report.html")
    assert (metrics["images"], metrics["leaf_accuracy"]) == (9, 100)
    own.calibrate(form(paths, labels))
    assert len(own.photos) == 18


def test_arrays_agree_with_predictions(model, folder):
    paths, labels = files(folder / "test")
    dataset = hugging_face(paths, labels)
    probabilities, results = model.predict_proba(dataset), model.predict(pd.DataFrame({"path": paths, "n": 1}))
    assert [model.classes[column] for column in probabilities.argmax(1)] == labels
    assert probabilities.max(1) == pytest.approx([result.probability for result in results], abs=1e-4)
    assert model.predict_proba(paths, known=True).sum(1) == pytest.approx(1)
    embeddings = model.embed(paths)
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1, abs=1e-5)
    assert (embeddings.shape, model.embed([]).shape) == ((9, 24), (0, 24))


def test_a_tables_ranks_and_groups(tiny, folder):
    paths, labels = files(folder / "train")
    table = pd.DataFrame(
        {"path": paths, "top": ["thing"] * 3 + ["animal"] * 6, "own": labels, "group": [1, 1, None] * 3}
    )
    model = protect.fit(table, backbone=tiny, reading=protect.Reading(ranks=["top", "own"]))
    assert model.predict(paths[-1])[0].path == ["animal", "owl"]
    assert int((model.photos.groups != 0).sum()) == 6


def test_mistakes_name_their_cause(tiny, folder):
    paths, labels = files(folder / "train")
    for images, message in [
        (paths, "needs a label"),
        ((paths, labels), "needs a label"),
        ([], "no images"),
        ([(5, "dog")], "row 0: An image is"),
        ([(b"text", "dog"), (paths[0], "car")], "Cannot read the image <row 0>"),
        (pd.DataFrame({"path": paths, "label": [*labels[:-1], None]}), "row 8: the image has no label"),
        (pd.DataFrame({"path": paths, "a": labels, "b": labels}), "which column holds the labels"),
        (hugging_face(paths, [-1] * 9), "row 0: the image has no label"),
        (datasets.DatasetDict(train=hugging_face(paths, labels)), "one of its parts: train"),
        (hugging_face(paths, labels).to_iterable_dataset(), "without streaming"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            protect.fit(images, backbone=tiny)
    with pytest.raises(ValueError, match="reads its images from files"):
        protect.fit(FORMS["bytes"](paths, labels), backbone=tiny, preset="best")


def test_scikit_learn(tiny, folder):
    paths, labels = files(folder / "train")
    numbers = np.array([{"car": 10, "dog": 2, "owl": 7}[label] for label in labels])
    classifier = protect.ImageClassifier(backbone=tiny)
    assert cross_val_score(classifier, np.array(paths)[:, None], numbers, cv=3, scoring="roc_auc_ovr").min() == 1
    pipeline = make_pipeline(FunctionTransformer(lambda paths: list(map(Image.open, paths))), classifier)
    assert pipeline.fit(paths, labels).score(*files(folder / "test")) == 1
    with pytest.raises(ValueError, match="a leaf of its own"):
        classifier.fit(paths, [*labels[:-1], "OWL"])


def test_the_rest_needs_none_of_those_libraries(tiny, folder):
    code = (
        "import sys; sys.modules.update(pandas=None, sklearn=None, datasets=None); from protect import *;"
        f"from pathlib import Path; pairs = [(p.read_bytes(), p.parent.name) for p in Path('{folder}').glob('train/*/*')];"
        f"print(fit(pairs, backbone='{tiny}').embed(pairs[0][0]).shape)"
    )
    assert run(sys.executable, "-c", code).stdout == "(1, 24)\n"

"""Exported files, run by ONNX Runtime, against `predict`."""

import json
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import protect
from protect import exporting
from protect.cli import main
from protect.encoders.pictures import Preprocessing
from protect.exporting import export
from protect.trainers.methods.coop import CoOp
from tests.support import COLOURS, FIXTURES, REPO, TAXONOMY, picture, run, scene, write_backbone, write_photos
from tests.test_docs import EXAMPLE
from tests.test_encoders import RESNET

FP32 = {"MODEL.PRECISION": "fp32"}
# Of each class, between two classes, and like none of them.
PICTURES = [
    *(scene(colour, 100 + seed) for colour in COLOURS for seed in range(3)),
    *(scene(np.mean([colour, other], 0), 200) for colour in COLOURS for other in COLOURS[:2]),
    *(picture(colour, 0) for colour in [(0, 0, 0), (255, 255, 255), (255, 255, 0), (0, 0, 255)]),
]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("scenes"), TAXONOMY, 12, draw=scene)


@pytest.fixture(scope="module")
def model(tiny, scenes):
    return protect.fit(scenes, backbone=tiny, settings=FP32)


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model")
    return tmp_path / "model"


def compare_with_predict(model, file, accuracy=None):
    """Returns the predictions that the file was found to share."""
    session = onnxruntime.InferenceSession(file)
    about = json.loads(session.get_modelmeta().custom_metadata_map["protect"])
    inputs = {}
    for name, view in about["inputs"].items():
        preprocessing = Preprocessing(**{key: tuple(x) if isinstance(x, list) else x for key, x in view.items()})
        inputs[name] = np.stack([preprocessing.pixels(image) for image in PICTURES])
    size = session.get_inputs()[0].shape[0]
    batches = [
        session.run(None, {name: pixels[start : start + size] for name, pixels in inputs.items()})
        for start in range(0, len(PICTURES), size)
    ]
    probabilities, familiar, answers, leaves = map(np.concatenate, zip(*batches, strict=True))

    names, expected = about["tree"]["names"], model.predict(PICTURES, accuracy=accuracy)
    assert [names[node] for node in answers] == [result.label for result in expected]
    assert [names[node] for node in leaves] == [result.label for result in model.predict(PICTURES)]
    assert familiar.tolist() == [result.familiar for result in expected]
    assert (probabilities[:, 0] == 1).all()
    for depth in range(1, model.tree.height + 1):
        for row, result in zip(probabilities, model.predict(PICTURES, depth=depth, top=9), strict=True):
            own = {entry.label: row[names.index(entry.label)] for entry in result.top}
            assert own == pytest.approx({entry.label: entry.probability for entry in result.top}, abs=1e-4)
    return expected


def test_the_fast_preset_with_its_hedging(model, tmp_path):
    export(model, tmp_path / "model.onnx", accuracy=0.9, batch_size=2)
    results = compare_with_predict(model, tmp_path / "model.onnx", 0.9)
    assert {result.familiar for result in results} == {True, False}
    assert len({len(result.path) for result in results}) >= 3  # the answers are of several depths
    content = (tmp_path / "model.onnx").read_bytes()
    assert not [path for path in (REPO, tmp_path.parent, sys.prefix) if str(path).encode() in content]


@pytest.mark.parametrize("trainer", ["LoRAHead", "CoCoOp", "MaPLe_ProTeCt"])
def test_trained_models(tiny, scenes, tmp_path, trainer):
    settings = FP32 | {"OPTIM.MAX_STEPS": 4, "TRAINER.MAPLE.PROMPT_DEPTH": 2}
    model = protect.fit(scenes, trainer=trainer, backbone=tiny, settings=settings)
    export(model, tmp_path / "model.onnx", accuracy=0.7)
    compare_with_predict(model, tmp_path / "model.onnx", 0.7)


def test_a_zero_shot_model(tiny, data_root, tmp_path):
    model = protect.fit(tree=data_root / "tree.txt", backbone=tiny, settings=FP32)
    with pytest.raises(ValueError, match="not calibrated"):
        export(model, tmp_path / "model.onnx", accuracy=0.9)
    export(model, tmp_path / "model.onnx")
    compare_with_predict(model, tmp_path / "model.onnx")


@pytest.mark.parametrize("name", ["CoOp_ProTeCt", "KernelHead"])
def test_models_of_format_version_1_opened_in_bf16(tiny, tmp_path, name):
    rounded, exact = (
        protect.load(FIXTURES / "format_1" / name, settings={"MODEL.BACKBONE.NAME": tiny, "MODEL.PRECISION": precision})
        for precision in ("bf16", "fp32")
    )
    export(rounded, tmp_path / "model.onnx")
    compare_with_predict(exact, tmp_path / "model.onnx")


def test_two_backbones_and_the_manuals_example_without_pytorch(tiny, scenes, tmp_path):
    view = {"resize_mode": "squash", "interpolation": "bilinear", "mean": [0.1, 0.2, 0.3]}
    other = write_backbone(tmp_path / "other", 1, view, vision_cfg=RESNET | {"image_size": 64})
    model = protect.fit(scenes, backbone=f"{tiny}+{other}", settings=FP32)
    model.save(tmp_path / "model")
    assert main(["export", f"{tmp_path}/model", "--out", f"{tmp_path}/model.onnx", "--accuracy", "0.8"]) == 0
    compare_with_predict(model, tmp_path / "model.onnx", 0.8)

    (tmp_path / "new").mkdir()
    scene(COLOURS[2], 100).resize((57, 41)).save(tmp_path / "new/photo.jpg")
    example = dict(EXAMPLE.findall((REPO / "docs/export.md").read_text()))["python"]
    barred = "import sys; sys.modules.update(dict.fromkeys(['torch', 'protect', 'onnx']))\n"
    label, probability, familiar = run(sys.executable, "-c", barred + example, cwd=tmp_path).stdout.split()
    (result,) = model.predict(tmp_path / "new/photo.jpg", accuracy=0.8)
    assert (label, familiar) == (result.label, str(result.familiar))
    assert float(probability) == pytest.approx(result.probability, abs=1e-4)
    assert result.probability < 0.999  # or other pixels would give it too


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out earlier.onnx", "--force"),
        ("--out model/model.safetensors --force", "ends in .onnx"),
        ("--out model --force", "ends in .onnx"),
        ("--out earlier.onnx --force --accuracy 95", "between 0 and 1"),
        ("--out earlier.onnx --force --accuracy 0.9999", "calibration images"),
    ],
)
def test_a_refusal_changes_no_file(saved, tmp_path, monkeypatch, capsys, options, message):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    monkeypatch.chdir(tmp_path)
    (tmp_path / "earlier.onnx").write_text("earlier")
    before = contents()
    assert main(["export", "model", *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert contents() == before


def test_missing_tools_and_too_many_weights_are_named(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "LARGEST_FILE", 10_000)
    with pytest.raises(ValueError, match="smaller backbone"):
        export(saved, tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ValueError, match=r"needs onnxscript.*\[onnx\]"):
        export(saved, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "cannot be traced"),
        (lambda _, x: -x if torch.compiler.is_exporting() else x, "are off by"),
    ],
    ids=["branching", "different"],
)
def test_a_method_that_does_not_survive_tracing_leaves_no_file(tiny, tmp_path, monkeypatch, encode, message):
    monkeypatch.setattr(CoOp, "encode_images", encode)
    model = protect.load(FIXTURES / "format_1/CoOp_ProTeCt", settings={"MODEL.BACKBONE.NAME": tiny})
    with pytest.raises(ValueError, match=message):
        export(model, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())

"""The library inside someone else's program, and on a machine that does not cooperate."""

import multiprocessing
import os
import pickle
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import protect
from protect.classifier.calibration import Calibration
from protect.cli import main
from protect.encoders import cache as cache_module
from protect.encoders.image import VisionTransformer
from protect.encoders.image_files import UnreadableImageError
from protect.trainers.inference import frozen_pipeline
from protect.trainers.launch import launch
from protect.trainers.methods.coop import CoOp
from tests.support import TAXONOMY, run, scene, write_backbone, write_photos

SHORT = {"OPTIM.MAX_STEPS": 3}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("scenes"), TAXONOMY, 5, draw=scene)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PROTECT_CACHE", str(tmp_path / "cache"))


def answers(model, photos):
    return [(result.label, round(result.probability, 4)) for result in model.predict(photos / "test")]


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()  # noqa: NPY002


@pytest.mark.parametrize("options", [{}, {"preset": "best"}, {"trainer": "CoOp"}], ids=str)
def test_generators_threads_and_standard_output_are_left_alone(scenes, photos, tmp_path, capsys, options):
    backbone = str(write_backbone(tmp_path / "backbone"))  # one that has not been loaded yet
    before, threads = generators(), torch.get_num_threads()
    protect.fit(scenes, backbone=backbone, settings=SHORT, **options).save(tmp_path / "model")
    protect.load(tmp_path / "model").predict(photos / "test", ["dog", "a new name"])
    assert generators() == before
    assert not capsys.readouterr().out
    assert torch.get_num_threads() == ThreadPoolExecutor().submit(torch.get_num_threads).result() == threads


@contextmanager
def doubles():
    torch.set_default_dtype(torch.float64)
    yield
    assert torch.get_default_dtype() == torch.float64
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("trainer", [None, "CoOp"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), doubles])
def test_the_callers_modes_change_nothing(scenes, photos, tmp_path, monkeypatch, mode, trainer):
    def fitted():
        settings = SHORT | {"MODEL.PRECISION": "fp32"}
        return protect.fit(scenes, backbone=str(write_backbone(tmp_path / "b")), trainer=trainer, settings=settings)

    expected = answers(fitted(), photos)
    with mode():
        fitted().save(tmp_path / "model")
        assert answers(protect.load(tmp_path / "model", settings={"MODEL.PRECISION": "fp32"}), photos) == expected


def test_threads_fit_and_predict_at_once(tiny, scenes, photos):
    def work(seed):
        return answers(protect.fit(scenes, backbone=tiny, seed=seed, shots=4), photos)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, [1, 2, 1])) == [work(1), work(2), work(1)]


def test_a_model_and_its_errors_cross_to_other_processes(tiny, scenes, photos, tmp_path):
    model = protect.fit(scenes, backbone=tiny)
    tuned = protect.fit(scenes, backbone=tiny, trainer="CoOp", settings=SHORT)
    assert answers(pickle.loads(pickle.dumps(tuned)), photos) == answers(tuned, photos)
    (tmp_path / "bad.png").write_text("no image")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply_async(answers, (model, photos)).get(120) == answers(model, photos)
        with pytest.raises(UnreadableImageError, match=r"bad\.png"):
            pool.apply_async(model.predict, [tmp_path / "bad.png"]).get(120)


def test_a_plugins_features_never_reach_another_methods_cache(backbone, scenes):
    class Negated(CoOp):
        def frozen_features(self, images):
            return -super().frozen_features(images)

    class Named(Negated):
        feature_kind = "embedding"

        def frozen_features(self, images):
            return 2 * super().frozen_features(images)

    paths = sorted(map(str, scenes.rglob("0.png")))
    negated, named, plain = (
        next(frozen_pipeline(kind(backbone, ["a"])).rows(paths, 9)) for kind in (Negated, Named, CoOp)
    )
    torch.testing.assert_close([negated, named], [-plain, -2 * plain])


def test_augmented_views_are_encoded_once_for_every_method_within_a_bound(settings, tmp_path, monkeypatch):
    settings |= {"INPUT.TRANSFORMS": ["random_resized_crop", "random_flip"], "TEST.NO_TEST": True}
    encoded, forward = [], VisionTransformer.forward
    monkeypatch.setattr(VisionTransformer, "forward", lambda self, x: encoded.append(len(x)) or forward(self, x))

    def train(name, **changes):
        encoded.clear()
        launch(settings | {"OUTPUT_DIR": tmp_path / name} | changes)
        return sum(encoded), (tmp_path / name / "model.safetensors").read_bytes()

    count, weights = train("first")
    assert (count, train("again"), train("other", **{"TRAINER.NAME": "KgCoOp"})[0]) == (72, (0, weights), 0)
    (kept,) = cache_module.cache_files()
    monkeypatch.setattr(cache_module, "MAX_VIEW_BYTES", kept.stat().st_size)
    assert train("another seed", SEED=2)[0] == 72
    assert not kept.exists()
    assert train("two views for three epochs", SEED=3, **{"DATALOADER.TRAIN_X.NUM_VIEWS": 2})[0] == 48


def test_a_cache_that_cannot_be_written_stops_nothing(tiny, scenes, photos, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PROTECT_CACHE", str(tmp_path / "file/cache"))
    monkeypatch.chdir(tmp_path)
    assert protect.fit(scenes, backbone=tiny).evaluate(photos / "test")["images"] == 36
    assert protect.fit(scenes, backbone=tiny, trainer="CoOp", settings=SHORT).tree.height == 3
    assert "Going on without the feature cache" in capsys.readouterr().err


def test_a_closed_standard_output_is_no_error(tiny, scenes, tmp_path):
    both = '"$0" -m protect fit "$1" --out "$2" --backbone "$3" >&- && "$0" -m protect predict "$2" "$1" >&-'
    assert "Traceback" not in run("bash", "-c", both, sys.executable, scenes, tmp_path / "model", tiny).stderr


def test_ctrl_c_during_calibration_keeps_the_training(tiny, scenes, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    for options in ({"trainer": "CoOp"}, {"preset": "best"}):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Calibration, "fit", interrupt)
            protect.fit(scenes, backbone=tiny, settings=SHORT, **options)
        assert "Finish training" in capsys.readouterr().err
        assert protect.fit(scenes, backbone=tiny, settings=SHORT, **options).calibration
        assert "Finish training" not in capsys.readouterr().err


@pytest.mark.parametrize("is_first", [True, False])
def test_a_kill_at_any_point_of_a_save_leaves_the_old_model_or_the_new(tiny, scenes, tmp_path, monkeypatch, is_first):
    """The folder is copied before each change to it, which is what a kill there would leave."""
    old, new, folder, moments = *(protect.fit(scenes, backbone=tiny, shots=k) for k in (4, 5)), tmp_path / "model", []
    if not is_first:
        old.save(folder)

    def watched(change):
        def wrapper(*arguments, **options):
            moments.append(shutil.copytree(folder, tmp_path / f"killed-{len(moments)}"))
            return change(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for owner, name in ((os, "replace"), (os, "fsync"), (Path, "replace"), (Path, "unlink"), (Path, "write_bytes")):
            patch.setattr(owner, name, watched(getattr(owner, name)))
        new.save(folder, overwrite=True)
    found = []
    for moment in [*moments, folder]:
        found.append(len(protect.load(moment).photos) if (moment / "model.json").exists() else 0)
        old.save(moment, overwrite=bool(found[-1]))
        assert len(protect.load(moment).photos) == 24
    assert found == sorted(found)
    assert set(found) == {0 if is_first else 24, 30}


def test_force_replaces_a_model_and_nothing_else(tiny, scenes, settings, tmp_path, capsys):
    launch(settings | {"OPTIM.MAX_STEPS": 1})
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/model.json").write_text('{"modelTopology": {}}')
    for folder, message in (("run", "holds a training run"), ("theirs", "another program's")):
        assert main(["fit", str(scenes), "--backbone", tiny, "--out", str(tmp_path / folder), "--force"]) == 1
        assert message in capsys.readouterr().err


def test_unreadable_photos_are_passed_over_on_request(tiny, scenes, tmp_path, capsys):
    (shutil.copytree(scenes, tmp_path / "photos") / "tree/0.png").write_text("no image")
    with pytest.raises(ValueError, match=r"tree/0\.png"):
        protect.fit(tmp_path / "photos", backbone=tiny)
    model = protect.fit(tmp_path / "photos", backbone=tiny, reading=protect.Reading(skip_unreadable=True))
    assert "Passed over: Cannot read the image" in capsys.readouterr().err
    assert [Path(path).parent.name for path in model.photos.paths] == [
        model.tree.names[n] for n in model.photos.targets
    ]
    assert len(model.photos) == 29


def test_bytes_open_files_and_an_empty_folder_among_others(tiny, scenes, tmp_path):
    model, path = protect.fit(scenes, backbone=tiny), scenes / "tree/0.png"
    (tmp_path / "empty").mkdir()
    with path.open("rb") as file:
        results = model.predict([path, tmp_path / "empty", path.read_bytes(), file])
    assert [result.label for result in results] == ["tree"] * 3

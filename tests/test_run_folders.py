"""A run replaces nobody's files, shares its folder with no other, and stands only for the inputs that it had."""

import shutil
import signal
import sys
from pathlib import Path

import pytest

import protect
from protect.trainers.base import TrainerX
from protect.trainers.launch import launch
from tests.support import build_trainer, picture, run, words, write_backbone
from tests.test_runs import after_step, assert_same_weights

IMAGES = "caltech-101/101_ObjectCategories"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def interrupt(settings):
    with pytest.raises(KeyboardInterrupt):
        after_step(build_trainer(settings), 2, lambda: signal.raise_signal(signal.SIGINT)).train()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", "learning_rate: 0.1"),
        ("config.yaml", "TRAINER: {NAME: CoOp_ProTeCt}  # my recipe"),
        ("config.yaml", "- {not YAML"),
        ("config.yaml", "_BASE_: [a, b]"),
        ("model.safetensors", "theirs"),
        ("checkpoint.pt", "theirs"),
        ("shots.csv", "theirs"),
        ("epoch-1/model.safetensors", "theirs"),
    ],
)
def test_someone_elses_file_is_not_replaced(settings, tmp_path, name, text):
    theirs = tmp_path / "run" / name
    theirs.parent.mkdir(parents=True)
    theirs.write_text(text)
    with pytest.raises(FileExistsError, match=f"would replace: {Path(name).parts[0]}"):
        launch(settings | {"SEED": -1})
    assert contents(tmp_path / "run") == {theirs: text.encode()}


def test_a_runs_config_does_not_vouch_for_a_model_put_beside_it(settings, tmp_path):
    launch(settings)
    (tmp_path / "run/metrics.json").unlink()
    (tmp_path / "run/model.safetensors").write_text("theirs")
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        launch(settings)
    assert (tmp_path / "run/model.safetensors").read_text() == "theirs"


def test_files_that_a_run_never_writes_may_stay(settings, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/slurm.out").write_text("queued")
    assert launch(settings)["images"] == 24
    assert (tmp_path / "run/slurm.out").read_text() == "queued"


def test_a_second_process_is_kept_out_of_a_running_folder(settings, tmp_path):
    def start_another():
        before = contents(tmp_path / "run")
        others.append(run(sys.executable, "-m", "protect", "train", *words(settings), check=False))
        assert contents(tmp_path / "run") == before

    others = []
    after_step(build_trainer(settings), 2, start_another).train()
    assert others[0].returncode == 1
    assert others[0].stderr.startswith("error: Another process is already doing this run")
    launch(settings | {"OUTPUT_DIR": tmp_path / "alone"})
    assert_same_weights(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize(("changes", "message"), [({}, "has just finished"), ({"SEED": 2}, "SEED was 1, now 2")])
def test_a_run_that_ended_while_another_was_loading_is_kept(settings, tmp_path, changes, message):
    late = build_trainer(settings | changes)
    launch(settings)
    finished = contents(tmp_path / "run")
    with pytest.raises(FileExistsError, match=message):
        late.train()
    assert contents(tmp_path / "run").items() >= finished.items()


def test_the_second_of_two_identical_fits_is_told_of_the_first(tiny, photos, monkeypatch):
    def fit():
        return protect.fit(photos / "train", trainer="CoOp", backbone=tiny, settings={"OPTIM.MAX_EPOCH": 1})

    def fit_again(_):
        with pytest.raises(FileExistsError, match="Another process is already doing this run") as refusal:
            fit()
        refusals.append(refusal)

    refusals = []
    monkeypatch.setattr(TrainerX, "before_epoch", fit_again)
    assert len(fit().tree.leaf_nodes) == 6
    assert len(refusals) == 1


@pytest.fixture
def editable(settings, data_root, tmp_path):
    """Settings on files of their own, and an edit to each."""
    data, backbone = shutil.copytree(data_root, tmp_path / "data"), write_backbone(tmp_path / "backbone")
    own = {"DATASET.ROOT": data, "DATASET.TREE": data / "tree.txt", "MODEL.BACKBONE.NAME": backbone}
    edits = {
        "tree": lambda: (data / "tree.txt").write_text((data / "tree.txt").read_text() + "\nanimal | a creature"),
        "backbone's weights": lambda: write_backbone(backbone, seed=1),
        "training images": lambda: picture((0, 0, 0), 1).save(data / IMAGES / "dog/0.png"),
        "test images": lambda: picture((0, 0, 0), 1, size=(20, 20)).save(data / IMAGES / "dog/9.png"),
    }
    return settings | own | {"DATASET.NUM_SHOTS": -1}, edits


@pytest.mark.parametrize("changed", ["tree", "backbone's weights", "training images"])
def test_a_run_is_not_resumed_on_files_that_were_edited(editable, tmp_path, changed):
    settings, edits = editable
    interrupt(settings)
    edits[changed]()
    before = contents(tmp_path / "run")
    with pytest.raises(ValueError, match=f"The {changed} changed"):
        launch(settings)
    assert contents(tmp_path / "run") == before


def test_a_run_resumes_after_its_data_moved_and_a_test_image_was_mended(editable, tmp_path):
    settings, edits = editable
    interrupt(settings)
    edits["test images"]()
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved", copy_function=shutil.copyfile)
    metrics = launch(settings | {"DATASET.ROOT": moved})
    assert "Resuming after step 3" in (tmp_path / "run/log.txt").read_text()
    assert launch(settings) == metrics


@pytest.mark.parametrize("changed", ["tree", "backbone's weights", "training images", "test images"])
def test_a_finished_run_does_not_stand_for_files_that_were_edited(editable, tmp_path, changed):
    settings, edits = editable
    launch(settings)
    edits[changed]()
    before = contents(tmp_path / "run")
    with pytest.raises(ValueError, match=f"The {changed} changed"):
        launch(settings)
    assert contents(tmp_path / "run") == before


def test_a_finished_evaluation_does_not_stand_for_another_tree(editable):
    settings, edits = editable
    launch(evaluation := settings | {"TRAINER.NAME": "ZeroshotCLIP", "EVAL.ONLY": True})
    edits["tree"]()
    with pytest.raises(ValueError, match="The tree changed"):
        launch(evaluation)


def test_a_finished_run_does_not_stand_for_other_initial_weights(settings, tmp_path):
    launch(settings | {"OUTPUT_DIR": tmp_path / "start"})
    launch(continued := settings | {"MODEL.INIT_WEIGHTS": tmp_path / "start"})
    shutil.rmtree(tmp_path / "start")
    launch(settings | {"OUTPUT_DIR": tmp_path / "start", "SEED": 2})
    with pytest.raises(ValueError, match="The initial weights changed"):
        launch(continued)


def test_a_finished_run_without_digests_is_checked_by_its_shots(editable, tmp_path):
    settings, _ = editable
    metrics = launch(settings)
    (tmp_path / "run/inputs.json").unlink()
    assert launch(settings) == metrics
    settings["DATASET.TREE"].write_text(settings["DATASET.TREE"].read_text().replace("bird/owl", "mammal/owl"))
    with pytest.raises(ValueError, match="their labels are no longer"):
        launch(settings)

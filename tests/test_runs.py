"""The loop: its records, its schedule, and what happens when it is stopped or misused."""

import errno
import json
import math
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from protect.cli import main
from protect.configs.merge import BUNDLED, read_settings
from protect.trainers.config import build_config
from protect.trainers.launch import launch
from protect.trainers.optim import learning_rate
from tests.support import FIXTURES, build_trainer, run, words

AUGMENTED = {"INPUT.TRANSFORMS": ["random_resized_crop", "random_flip"]}
WARM = {"OPTIM.WARMUP_EPOCH": 1, "OPTIM.LR_SCHEDULER": "cosine"}


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), atol=0, rtol=0)


def log_of(settings):
    return (Path(settings["OUTPUT_DIR"]) / "log.txt").read_text()


def test_a_runs_records(settings):
    metrics = launch(settings | {"TRAIN.TENSORBOARD": True, "TEST.COMPUTE_CMAT": True, "TEST.PER_CLASS_RESULT": True})
    folder, log = Path(settings["OUTPUT_DIR"]), log_of(settings)
    files = "cmat.pt config.yaml inputs.json log.txt metrics.json model.json model.safetensors shots.csv tensorboard"
    assert sorted(os.listdir(folder)) == files.split()
    assert json.loads((folder / "metrics.json").read_text()) == metrics
    assert metrics["by_name"]["hca"] <= metrics["leaf_accuracy"] == metrics["by_tree"]["hca"]
    assert 100 * torch.load(folder / "cmat.pt").diag().mean() == pytest.approx(metrics["leaf_accuracy"])
    assert len((folder / "shots.csv").read_text().splitlines()) == 1 + 24
    assert re.search(r"epoch \[3/3\] batch \[3/3\] time \S+ \(\S+\) data \S+ \(\S+\) loss .* lr \S+ eta 0:00:00", log)
    # Upstream's rule for reading a log, in both of its wordings.
    for signal_line in ("\nFinish training\n", "\nFinished training\n"):
        (accuracy,) = re.findall(r"\* accuracy: ([\.\deE+-]+)%", log.partition(signal_line)[2])
        assert float(accuracy) == round(metrics["leaf_accuracy"], 1)
    assert "* class: 2 (owl)\ttotal: 4" in log


def test_a_run_repeats_from_its_config_with_any_number_of_workers(settings, tmp_path):
    first = launch(settings | AUGMENTED | {"SEED": -1, "DATALOADER.NUM_WORKERS": 0})
    recorded = read_settings(tmp_path / "run/config.yaml")
    assert launch(recorded | {"OUTPUT_DIR": tmp_path / "again", "DATALOADER.NUM_WORKERS": 2}) == first
    assert_same_weights(tmp_path / "run", tmp_path / "again")
    launch(recorded | {"OUTPUT_DIR": tmp_path / "other", "SEED": recorded["SEED"] + 1})
    assert (tmp_path / "other/shots.csv").read_text() != (tmp_path / "run/shots.csv").read_text()


def after_step(trainer, step, action):
    forward_backward = trainer.forward_backward

    def wrapped(batch):
        measured = forward_backward(batch)
        if trainer.state.step == step:
            action()
        return measured

    trainer.forward_backward = wrapped
    return trainer


@pytest.mark.parametrize("name", ["CoOp_ProTeCt", "TCP_ProTeCt", "PromptSRC", "DAPT", "LoRAHead"])
def test_ctrl_c_saves_and_the_run_resumes_exactly(settings, tmp_path, name):
    settings |= {"TRAINER.NAME": name} | AUGMENTED | WARM
    launch(settings | {"OUTPUT_DIR": tmp_path / "whole"})
    for step in (2, 4, 8):  # at an epoch's end, within one, and at the last step
        with pytest.raises(KeyboardInterrupt):
            after_step(build_trainer(settings), step, lambda: signal.raise_signal(signal.SIGINT)).train()
    launch(settings)
    assert "Resuming after step 5 of 9" in log_of(settings)
    assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_killed_at_twenty_random_moments(settings, tmp_path, monkeypatch):
    settings |= WARM | {"OPTIM.MAX_EPOCH": 150, "TRAIN.CHECKPOINT_SECONDS": 0.0, "USE_CUDA": False}
    done = run(
        sys.executable, "-m", "tests.kill_repeatedly", json.dumps(settings), 20, PROTECT_CACHE=tmp_path / "cache"
    )
    assert done.stdout.split() == ["20"]
    assert "Resuming after step" in log_of(settings)
    monkeypatch.setenv("PROTECT_CACHE", str(tmp_path / "as empty"))
    launch(settings | {"OUTPUT_DIR": tmp_path / "whole", "TRAIN.CHECKPOINT_SECONDS": 30.0})
    assert_same_weights(tmp_path / "whole", tmp_path / "run")


def test_a_full_disk_leaves_the_last_checkpoint(settings, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    settings |= {"TRAIN.CHECKPOINT_SECONDS": 0.0}
    with pytest.raises(OSError, match=r"checkpoint\.pt: No space left"):
        after_step(build_trainer(settings), 4, lambda: monkeypatch.setattr(os, "fsync", fail)).train()
    monkeypatch.undo()
    launch(settings)
    assert "Resuming after step 4" in log_of(settings)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_disk_that_fills_under_the_curves(settings, tmp_path):
    def fill():
        (events,) = (tmp_path / "run/tensorboard").iterdir()
        events.unlink()
        events.symlink_to("/dev/full")

    settings |= {"TRAIN.CHECKPOINT_SECONDS": 0.0, "TRAIN.TENSORBOARD": True}
    with pytest.raises(OSError, match="run: No space left"):
        after_step(build_trainer(settings), 4, fill).train()
    launch(settings)
    assert "Resuming after step 4" in log_of(settings)


def test_a_resumed_runs_curves_have_each_step_once(settings, tmp_path):
    trainer = build_trainer(settings := settings | {"TRAIN.TENSORBOARD": True})
    after_step(trainer, 2, trainer._save_checkpoint)
    with pytest.raises(ZeroDivisionError):
        after_step(trainer, 6, lambda: 1 / 0).train()
    metrics = launch(settings)
    curves = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [point.step for point in curves.Scalars("train/loss")] == list(range(1, 10))
    assert curves.Scalars("test/leaf_accuracy")[0].value == pytest.approx(metrics["leaf_accuracy"])


def test_a_finished_run_is_skipped_and_another_config_refused(settings, tmp_path):
    metrics, log = launch(settings), log_of(settings)
    assert launch(settings) == metrics
    with pytest.raises(FileExistsError, match=r"OPTIM\.LR was 0\.003, now 0\.1"):
        launch(settings | {"OPTIM.LR": 0.1})
    assert log_of(settings) == log
    (tmp_path / "run/config.yaml").unlink()
    with pytest.raises(FileExistsError, match="another run"):
        launch(settings)


def test_an_unfinished_run_of_format_version_1_still_resumes(tiny, data_root, tmp_path, monkeypatch):
    """The fixture is never regenerated: it stands for what users have on disk."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "format_1/unfinished", "run")
    os.symlink(tiny, "tiny")
    os.symlink(data_root, "data")
    recorded = read_settings("run/config.yaml")
    with pytest.raises(FileExistsError, match="NUM_VIEWS was 0, now 2"):  # a key that is newer than the run
        launch(recorded | {"DATALOADER.TRAIN_X.NUM_VIEWS": 2})
    launch(recorded)
    launch(recorded | {"OUTPUT_DIR": "whole"})
    assert "Resuming after step 5 of 9" in log_of(recorded)
    torch.testing.assert_close(weights("run"), weights("whole"), atol=1e-4, rtol=0)


def test_epochs_take_a_limited_number_of_views_in_turn(settings):
    def epochs(views):
        changes = {"TRAINER.NAME": "MaPLe", "DATALOADER.TRAIN_X.NUM_VIEWS": views}
        loader = build_trainer(settings | AUGMENTED | changes).train_loader_x
        for epoch in range(4):
            loader.epoch = epoch
            order, images = (torch.cat([batch[key] for batch in loader]) for key in ("index", "img"))
            yield order.tolist(), images[order.argsort()].tolist()

    (orders, fresh), (same_orders, limited) = (zip(*epochs(views), strict=True) for views in (0, 2))
    assert same_orders == orders
    assert limited == fresh[:2] * 2 != fresh
    assert fresh[0] != fresh[1]


def test_a_loss_that_is_no_number_saves_no_model(settings, tmp_path):
    trainer = build_trainer(settings)
    with pytest.raises(FloatingPointError, match="nan at step 3"):
        after_step(trainer, 1, lambda: trainer.model.ctx.data.fill_(math.nan)).train()
    assert not list((tmp_path / "run").glob("model.*"))


@pytest.mark.parametrize("broken", [("dog/0.png", "owl/1.png"), ("dog/9.png", "owl/11.png")], ids=["train", "test"])
def test_unreadable_images_are_named_before_training(settings, data_root, tmp_path, broken):
    shutil.copytree(data_root, tmp_path / "data")
    for name in broken:
        (tmp_path / "data/caltech-101/101_ObjectCategories" / name).write_text("no image")
    trainer = build_trainer(settings | {"DATASET.ROOT": tmp_path / "data", "DATASET.NUM_SHOTS": -1})
    with pytest.raises(ValueError, match="(?s)" + ".*".join(broken)):
        trainer.train()
    assert trainer.state.step == 0


def test_the_log_tells_what_was_really_done(settings):
    # Climbing the loss for long enough ends below any other classifier.
    trainer = build_trainer(
        settings | {"DATASET.NUM_SHOTS": 16, "TRAINER.COOP.CTX_INIT": "a drawing of", "OPTIM.MAX_EPOCH": 10}
    )
    trainer.state.optimizers["method"].param_groups[0]["maximize"] = True
    trainer.train()
    log = log_of(settings)
    assert "'a drawing of {}.', whose first 3 tokens" in log
    assert "fewer than the 16 shots asked for: dog has 6" in log
    assert trainer.metrics["below_zero_shot"]
    assert "BELOW zero-shot" in log


def test_best_val_and_load_epoch(settings, tmp_path):
    trainer = build_trainer(settings | {"TEST.FINAL_MODEL": "best_val", "TRAIN.CHECKPOINT_FREQ": 1})
    scores = iter([10.0, 30.0, 30.0, 0.0])
    trainer.test = lambda split=None: next(scores)
    trainer.train()
    assert_same_weights(tmp_path / "run", tmp_path / "run/epoch-2")
    trainer.load_model(tmp_path / "run", 3)
    assert torch.equal(trainer.model.ctx.cpu(), weights(tmp_path / "run/epoch-3")["method.ctx"])
    with pytest.raises(ValueError, match="not of epoch 7"):
        trainer.load_model(tmp_path / "run", 7)


def test_a_model_is_never_evaluated_under_other_settings(settings, tmp_path):
    launch(settings)
    evaluation = settings | {"EVAL.ONLY": True, "EVAL.MODEL_DIR": tmp_path / "run", "OUTPUT_DIR": tmp_path / "test"}
    with pytest.raises(ValueError, match="CLASS_TOKEN_POSITION 'end'"):
        launch(evaluation | {"TRAINER.COOP.CLASS_TOKEN_POSITION": "front"})
    assert set(launch(evaluation | {"DATASET.TREE": "none"})) == {
        "leaf_accuracy",
        "images",
        "zero_shot",
        "below_zero_shot",
    }


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_upstream_checkpoints_load_strictly_and_run_nothing(settings, tmp_path):
    trainer, path = build_trainer(settings | {"TRAINER.NAME": "MaPLe"}), tmp_path / "theirs/ckpt/last.pth"
    path.parent.mkdir(parents=True)
    learned = {key: torch.randn_like(tensor).half() for key, tensor in trainer.model.state_dict().items()}
    frozen = dict.fromkeys(
        ["model.image_encoder.proj", "model.logit_scale", "model.prompt_learner.token_prefix"], torch.ones(1)
    )
    whole = frozen | {f"model.prompt_learner.{key}": tensor for key, tensor in learned.items()}
    torch.save(whole, path)
    trainer.load_model(tmp_path / "theirs")
    torch.testing.assert_close(trainer.model.state_dict(), learned, check_dtype=False, atol=0, rtol=0)

    del whole["model.prompt_learner.proj.bias"]
    for content, message in [
        (whole, "it lacks proj.bias"),
        (whole | {"model.prompt_learner.other": torch.ones(1)}, "other has no place"),
        ({"state_dict": whole, "scheduler": Payload(str(tmp_path / "ran"))}, "was refused"),
    ]:
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            trainer.load_model(tmp_path / "theirs")
    assert not (tmp_path / "ran").exists()


def recipe(name, **changes):
    return build_config(read_settings(f"configs/trainers/{name}.yaml") | {"TRAINER.NAME": "CoOp", "SEED": 1} | changes)


def test_dassls_schedule():
    rates = [learning_rate(recipe("CoOp/vit_b16", **{"OPTIM.MAX_EPOCH": 5}).OPTIM, epoch) for epoch in range(5)]
    assert rates == pytest.approx([1e-5, 2e-3, 1.8090e-3, 1.3090e-3, 6.9098e-4], rel=1e-4)


def test_protects_schedule_swings(settings):
    own = {
        key: value
        for key, value in read_settings("configs/trainers/CoOp_ProTeCt/vit_b16.yaml").items()
        if "OPTIM" in key
    }
    trainer, rates = build_trainer(settings | own | {"OPTIM.MAX_EPOCH": 2}), []
    optimizer = trainer.state.optimizers["method"]
    optimizer.register_step_pre_hook(lambda *_: rates.append(trainer.get_current_lr()))
    trainer.train()
    assert rates == pytest.approx([0.001, 0.02, 0.01, 0, 0.01, 0.02])


@pytest.mark.parametrize("path", sorted(BUNDLED.rglob("*.yaml")), ids=lambda path: str(path.relative_to(BUNDLED)))
def test_every_bundled_file_merges(path):
    settings = read_settings(path)
    assert settings
    build_config({"TRAINER.NAME": "CoOp", "SEED": 1} | settings)


def test_upstreams_merge_order_and_spelling(settings, tmp_path):
    (tmp_path / "dataset.yaml").write_text("DATASET:\n  NUM_SHOTS: 1\nOPTIM:\n  LR: 0.5\n  MAX_EPOCH: 9\nSEED: 5\n")
    (tmp_path / "trainer.yaml").write_text(
        "INPUT:\n  SIZE: (32, 32)\nOPTIM:\n  LR: 1e-5\n  MAX_EPOCH: 7\nVERBOSE: True\n"
        "TRAINER:\n  COOP:\n    CTX_INIT: True\n    PREC: fp16\n    ALPHA: 1.0\n"
    )
    files = ["--config-file", tmp_path / "trainer.yaml", "--dataset-config-file", tmp_path / "dataset.yaml"]
    pairs = {key: settings[key] for key in settings if key not in ("SEED", "OPTIM.LR", "DATASET.NUM_SHOTS")}
    assert main(["train", *map(str, files), "--seed", "0", "--trainer", "MaPLe", *words(pairs)]) == 0
    recorded = read_settings(tmp_path / "run/config.yaml")
    keys = "SEED DATASET.NUM_SHOTS OPTIM.LR OPTIM.MAX_EPOCH TRAINER.NAME TRAINER.COOP.CTX_INIT"
    assert [recorded[key] for key in keys.split()] == [0, 1, 1e-5, 3, "CoOp_ProTeCt", "<template>"]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["OPTIM.MAX_EPOCHS", "1"], "Did you mean OPTIM.MAX_EPOCH"),
        (["OPTIM.LR", "fast"], "type float"),
        (["OPTIM.LR"], "KEY VALUE pairs"),
        (["--seed", "1"], "after every flag"),
        (["TRAINER.NAME", "coop_protect"], "nearest is 'CoOp_ProTeCt'"),
        (["TRAINER.NAME", "TCP", "TRAINER.COOP.CSC", "True"], "supports only False"),
        (["DATASET.NAME", ""], "no dataset named"),
        (["DATASET.TREE", ""], "needs a tree"),
        (["DATASET.ROOT", "nowhere"], "protect download Caltech101"),
        (["INPUT.SIZE", "(64, 64)"], "takes images of (32, 32)"),
        (["INPUT.TRANSFORMS", "['cutout']"], "not cutout"),
        (["DATALOADER.TRAIN_X.BATCH_SIZE", "0"], "at least 1"),
        (["DATALOADER.TRAIN_X.NUM_VIEWS", "-1"], "at least 0"),
        (["INPUT.RRCROP_SCALE", "(0.5,)"], "the least and the most area"),
        (["INPUT.PIXEL_STD", "(0, 0, 0)"], "the std above 0"),
        (["OPTIM.STEPSIZE", "()"], "one or more epochs"),
        (["DATASET.NUM_CUTS", "12"], "multiple of 5"),
        (["TRAINER.COOP.N_CTX", "100000"], "from 1 to 74 vectors"),
        (["TRAINER.NAME", "DAPT", "TRAINER.DAPT.VIS_NUM_TOKENS", "-1"], "from 0 to 1,000 vectors"),
        (["EVAL.ONLY", "True", "EVAL.MODEL_DIR", "nowhere"], "no model at nowhere"),
    ],
)
def test_a_mistake_gets_one_message(settings, capsys, extra, message):
    assert main(["train", *words(settings), *extra]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not os.path.exists(settings["OUTPUT_DIR"])

"""`protect results` averages the seeds of one experiment, and nothing else."""

import json

import pytest

from protect.cli import main
from protect.trainers.config import build_config
from tests.support import REPO, run, words


def write_run(folder, accuracy, seed, **changes):
    folder.mkdir(parents=True)
    cfg = build_config({"TRAINER.NAME": "CoOp", "SEED": seed, "OUTPUT_DIR": folder} | changes)
    (folder / "config.yaml").write_text(cfg.dump())
    (folder / "log.txt").write_text("")
    (folder / "metrics.json").write_text(json.dumps({"leaf_accuracy": accuracy}))


def write_log(folder, text):
    folder.mkdir(parents=True)
    (folder / "log.txt").write_text(text)


@pytest.fixture
def results(tmp_path, capsys, monkeypatch):
    """Each row's accuracies, and the notes."""
    monkeypatch.chdir(tmp_path)

    def read(*folders, column="leaf accuracy"):
        assert main(["results", "--json", *folders]) == 0
        output = capsys.readouterr()
        return {name: row[column] for name, row in json.loads(output.out).items() if column in row}, output.err

    return read


def test_other_trainers_and_settings_are_not_seeds(tmp_path, results):
    write_run(tmp_path / "a/seed1", 10, 1)
    write_run(tmp_path / "a/seed2", 20, 2, **{"DATALOADER.NUM_WORKERS": 0})
    write_run(tmp_path / "a/seed3", 30, 3, **{"TRAINER.NAME": "MaPLe"})
    write_run(tmp_path / "b/seed1", 40, 1, **{"OPTIM.LR": 0.1})
    write_run(tmp_path / "b/seed2", 50, 2, **{"OPTIM.LR": 0.2})
    for seed, trainer in enumerate(["CoOp", "CoOp", "TCP"]):
        write_log(tmp_path / f"c/seed{seed}", f"seed: {seed}\ntrainer: {trainer}\n* accuracy: {seed}.5%\n")
    assert results("a", "b", "c")[0] == {
        "a (TRAINER.NAME CoOp)": [10, 20],
        "a (TRAINER.NAME MaPLe)": [30],
        "b (OPTIM.LR 0.1)": [40],
        "b (OPTIM.LR 0.2)": [50],
        "c (TRAINER.NAME CoOp)": [0.5, 1.5],
        "c (TRAINER.NAME TCP)": [2.5],
    }


def test_a_run_from_before_a_key_had_its_default(tmp_path, results):
    write_run(tmp_path / "a/seed1", 10, 1)
    config = tmp_path / "a/seed1/config.yaml"
    (line,) = (line for line in config.read_text().splitlines(keepends=True) if "NUM_VIEWS" in line)
    config.write_text(config.read_text().replace(line, ""))
    write_run(tmp_path / "a/seed2", 20, 2)
    write_run(tmp_path / "a/seed3", 30, 3, **{"DATALOADER.TRAIN_X.NUM_VIEWS": 5})
    assert results("a")[0] == {
        "a (DATALOADER.TRAIN_X.NUM_VIEWS 0)": [10, 20],
        "a (DATALOADER.TRAIN_X.NUM_VIEWS 5)": [30],
    }


def test_seeds_may_each_start_from_a_model_of_their_own(tmp_path, results):
    for seed in (1, 2):
        write_run(tmp_path / f"a/seed{seed}", seed, seed, **{"MODEL.INIT_WEIGHTS": f"first/seed{seed}"})
    assert results("a")[0] == {"a": [1, 2]}


def test_a_seed_counts_once(tmp_path, results):
    for name, accuracy, seed in [("seed1", 10, 1), ("seed1_old", 20, 1), ("seed2", 30, 2), ("seed3", 30, 2)]:
        write_run(tmp_path / "a" / name, accuracy, seed)
    rows, notes = results("a", str(tmp_path / "a"))
    assert rows == {"a": [10, 30], "a/seed1_old": [20]}
    assert "a/seed3 has the seed of a/seed2" in notes


def test_linked_folders_are_followed_once(tmp_path, results):
    write_run(tmp_path / "a/seed1", 10, 1)
    write_run(tmp_path / "disk/second", 20, 2)
    write_run(tmp_path / "disk/b/seed1", 30, 1)
    links = {"seed2": "disk/second", "b": "disk/b", "latest": "a/seed1", "loop": "a", "up": ".", "broken": "gone"}
    for name, target in links.items():
        (tmp_path / "a" / name).symlink_to(tmp_path / target)
    assert results("a")[0] == {"a": [10, 20], "a/b": [30]}


@pytest.mark.parametrize(
    "text", ['{"loss": 1}\n{"loss": 2}', "[1]", "3", '{"leaf_accuracy": null}', '{"by_name": [1]}', '{"loss": 1}', ""]
)
def test_another_programs_files_are_passed_over(tmp_path, results, text):
    write_log(tmp_path / "a/seed1", "Finish training\n* accuracy: 80.0%\n")
    (tmp_path / "a/seed1/metrics.json").write_text(text)
    (tmp_path / "a/seed1/config.yaml").write_text("batch: 4")
    rows, notes = results("a")
    assert rows == {"a": [80]}
    assert "metrics.json does not hold a run's metrics" in notes


def test_tcps_two_folders_are_paired(tmp_path, results):
    write_run(tmp_path / "out/train_base/seed1", 80, 1)
    write_run(tmp_path / "out_eval/test_new/seed1", 20, 1)
    assert results("out", "out_eval", column="harmonic mean")[0] == {"out_eval/test_new": [32]}


def test_a_script_without_a_test_ends_well(tiny, data_root, tmp_path):
    extra = {"MODEL.BACKBONE.NAME": tiny, "OPTIM.MAX_EPOCH": 1, "TEST.NO_TEST": True}
    script = [REPO / "scripts/few_shot.sh", "CoOp", "vit_b16", "caltech101", 1]
    done = run("bash", *script, *words(extra), DATA=data_root, OUTPUT=tmp_path, SEEDS="1")
    assert "seed1 was trained without a test" in done.stderr


def test_a_sweep_without_a_test_is_refused_before_it_trains(settings, tmp_path, capsys):
    assert main(["sweep", "--vary", "OPTIM.LR", "0.1", *words(settings), "TEST.NO_TEST", "True"]) == 1
    assert "cannot run with TEST.NO_TEST" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()

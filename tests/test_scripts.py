"""The experiment scripts, sweeps and summaries, on the tiny model."""

import json
import shlex
import sys
from itertools import pairwise

import pytest

from protect.cli import main
from tests.support import REPO, run, words

SCRIPTS = {
    "coop/main.sh caltech101 vit_b16_ep50 middle 4 2 False": "caltech101/CoOp/vit_b16_ep50_2shots/nctx4_cscFalse_ctpmiddle/seed1",
    "coop/eval.sh dtd rn50": "evaluation/CoOp/rn50_16shots/nctx16_cscFalse_ctpend/dtd/seed1",
    "coop/zeroshot.sh dtd rn50": "ZeroshotCLIP/rn50/dtd",
    "cocoop/base2new_train.sh dtd 2": "base2new/train_base/dtd/shots_16/CoCoOp/vit_b16_c4_ep10_batch1_ctxv1/seed2",
    "cocoop/base2new_test.sh dtd 2": "base2new/test_new/dtd/shots_16/CoCoOp/vit_b16_c4_ep10_batch1_ctxv1/seed2",
    "cocoop/xd_train.sh 3": "imagenet/CoCoOp/vit_b16_c4_ep10_batch1_ctxv1_16shots/seed3",
    "cocoop/xd_test.sh dtd 3": "evaluation/CoCoOp/vit_b16_c4_ep10_batch1_ctxv1_16shots/dtd/seed3",
    "maple/base2new_train_maple.sh dtd 1": "base2new/train_base/dtd/shots_16/MaPLe/vit_b16_c2_ep5_batch4_2ctx/seed1",
    "maple/xd_test_maple.sh dtd 1": "evaluation/MaPLe/vit_b16_c2_ep5_batch4_2ctx_cross_datasets_16shots/dtd/seed1",
    "maple/reproduce_maple.sh dtd 1 w": "base2new/test_base/dtd/shots_16/MaPLe/vit_b16_c2_ep5_batch4_2ctx/seed1",
    "promptsrc/few_shot.sh dtd 4": "dtd/PromptSRC/vit_b16_c2_ep50_batch4_4+4ctx_few_shot_4shots/seed1",
    "promptsrc/xd_train.sh imagenet 1": "imagenet/PromptSRC/vit_b16_c2_ep20_batch4_4+4ctx_cross_datasets_16shots/seed1",
    "promptsrc/reproduce_few_shot.sh dtd 4 w": "few_shot/dtd/PromptSRC/vit_b16_c2_ep50_batch4_4+4ctx_few_shot_4shots/seed1",
    "kgcoop/base2new_train.sh dtd 8.0": "base2new/train_base/dtd/shots_16_8.0/KgCoOp/vit_b16_ep100_ctxv1/seed1",
    "kgcoop/run.sh": "base2new/train_base/caltech101/shots_16_8.0/KgCoOp/vit_b16_ep100_ctxv1/seed1",
    "zsclip/zeroshot.sh dtd rn50": "ZeroshotCLIP/rn50/dtd",
    "prograd/zeroshot.sh dtd rn50": "ZeroshotCLIP/rn50/dtd",
    "prograd/main.sh dtd rn50 end 16 8 False": "dtd/CoOp/rn50_8shots/nctx16_cscFalse_ctpend/seed1",
    "prograd/prograd.sh dtd rn50 end 16 8 False": "dtd/ProGrad/rn50_8shots/nctx16_cscFalse_ctpend/seed1",
    "prograd/eval.sh imagenetv2 rn50": "evaluation/CoOp/rn50_4shots/nctx16_cscFalse_ctpend/imagenetv2/seed1",
    "prograd/base2new_train_main.sh dtd": "base2new/train_base/dtd/shots_4/CoOp/rn50_ep100/seed1",
    "prograd/base2new_test_prograd.sh dtd": "base2new/test_new/dtd/shots_4/ProGrad/rn50_ep100/seed1",
    "dapt/main.sh dtd 4 0": "dtd/DAPT/vit_b16_ep100_4shots/seed1",
    "dapt/main.sh imagenet 16 0": "imagenet/DAPT/vit_b16_ep50_16shots/seed1",
    "dapt/eval.sh 0": "imagenetv2/DAPT/vit_b16_ep50_16shots/seed1",
    "vpt/base2new_train_vpt.sh dtd 1": "base2new/train_base/dtd/shots_16/VPT/vit_b16_c2_ep5_batch4_4/seed1",
    "independent-vlp/xd_test_ivlp.sh dtd 1": "evaluation/IVLP/vit_b16_c2_ep5_batch4_2+2ctx_16shots/dtd/seed1",
    "language-prompting/reproduce_lp.sh dtd 1 w": "base2new/test_base/dtd/shots_16/IVLP/vit_b16_c2_ep5_batch4_4ctx_language_only/seed1",
    "transfer.sh DAPT_ProTeCt vit_b16_ep50 domains": "imagenet/DAPT_ProTeCt/vit_b16_ep50_16shots/seed1",
    "protect_maple.sh imagenet 16": "imagenet/MaPLe_ProTeCt/vit_b16_imagenet_16shots/seed1",
}


@pytest.fixture
def trainings(tmp_path):
    """The arguments of each `protect train` that a script asks for."""
    # A stand-in interpreter, which says that it has the package and then prints what it is asked to run.
    (tmp_path / "python").write_text('#!/bin/sh\n[ "$1" = -I ] || echo "$@"\n')
    (tmp_path / "python").chmod(0o755)

    def of(script, **environment):
        environment |= {"PATH": f"{tmp_path}:/usr/bin:/bin", "SEEDS": "1", "OUTPUT": ""}
        lines = run("bash", *f"scripts/{script}".split(), **environment).stdout.splitlines()
        return [arguments for arguments in map(shlex.split, lines) if "train" in arguments]

    return of


def value_of(key, arguments):
    """The last one wins."""
    return dict(pairwise(arguments)).get(key)


@pytest.mark.parametrize("script", SCRIPTS)
def test_scripts_use_upstreams_folders(trainings, script):
    arguments = trainings(script)[0]
    assert value_of("--output-dir", arguments) == f"output/{SCRIPTS[script]}"
    assert all((REPO / word).exists() for word in arguments if word.endswith(".yaml"))


def test_tcps_and_kgcoops_own_output_folders(trainings):
    runs = trainings("tcp/base2new_train.sh", DATASETS="dtd sun397")
    rest = "shots_16_1.0/TCP/vit_b16_ep100_ctxv1/seed1"
    assert [(value_of("--output-dir", words), value_of("OPTIM.MAX_EPOCH", words)) for words in runs] == [
        (f"output_1108_4/base2new/train_base/dtd/{rest}", "50"),
        (f"output_1108_4_eval/base2new/test_new/dtd/{rest}", "50"),
        (f"output_1108_4/base2new/train_base/sun397/{rest}", "25"),
        (f"output_1108_4/base2new/test_new/sun397/{rest}", "25"),
    ]
    assert value_of("--model-dir", runs[1]) == value_of("--output-dir", runs[0])
    (only,) = trainings("kgcoop/xd_train.sh", DATASETS="dtd")
    folder = "output_1120_xd/base2new/train_base/dtd/shots_4_8.0/KgCoOp/vit_b16_ep100_ctxv1/seed1"
    assert (value_of("--output-dir", only), value_of("DATASET.SUBSAMPLE_CLASSES", only)) == (folder, None)


@pytest.mark.parametrize(
    ("arguments", "strength"),
    [
        ("dtd rn50 end 16 8 False", "0.8"),
        ("eurosat rn50 end 16 16 False LOSS.LAMBDA 1", "1"),
        ("dtd rn50_ep100 end 16 4 False", None),
        ("food101 rn50 end 16 16 False", None),
    ],
)
def test_prograds_weaker_projection(trainings, arguments, strength):
    assert value_of("LOSS.LAMBDA", trainings(f"prograd/prograd.sh {arguments}")[0]) == strength


def test_the_papers_script_ends_in_a_table(tiny, data_root, tmp_path):
    extra = ["MODEL.BACKBONE.NAME", tiny, "DATASET.TREE", data_root / "tree.txt", "OPTIM.MAX_EPOCH", 2]
    output = tmp_path / "a b; $(c)"
    done = run(
        "bash",
        REPO / "scripts/protect_coop.sh",
        "caltech101",
        2,
        *extra,
        cwd=tmp_path,
        DATA=data_root,
        OUTPUT=output,
        SEEDS="1 2",
    )
    first, second = (json.loads(path.read_text())["by_name"]["mta"] for path in output.rglob("metrics.json"))
    assert f"{(first + second) / 2:.2f} ± {abs(first - second) / 2:.2f}" in done.stdout.splitlines()[-1]


def test_a_sweep_tabulates_plots_and_skips_what_is_finished(settings, tmp_path, capsys):
    sweep = ["sweep", "--vary", "TRAINER.TCP.FUSION_WEIGHT", "0,1", "--seeds", "1", "--base-to-new"]
    arguments = [*sweep, *words(settings | {"TRAINER.NAME": "TCP"})]
    assert main(arguments) == 0
    first = capsys.readouterr()
    assert "harmonic mean" in first.out
    assert (tmp_path / "run/TRAINER.TCP.FUSION_WEIGHT/results.png").read_bytes().startswith(b"\x89PNG")
    assert main(arguments) == 0
    second = capsys.readouterr()
    assert (second.out, second.err.count("already finished")) == (first.out, 4)


def test_results_reads_upstreams_logs(tmp_path, capsys):
    logs = {
        "train_base/seed1": "epoch [1/2]\n* accuracy: 10.0%\nFinish training\n=> result\n* accuracy: 80.0%\n",
        "train_base/seed2": "epoch [1/2]\nFinished training\n* accuracy: 90.00%\n",
        "train_base/seed3": "epoch [1/2]\n* accuracy: 10.0%\n",
        "test_new/seed1": "=> result\n* accuracy: 20.0%\n",
    }
    for folder, log in logs.items():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "log.txt").write_text(log)
    assert main(["results", str(tmp_path)]) == 0
    output = capsys.readouterr()
    assert "85.00 ± 5.00" in output.out
    assert "32.00" in output.out
    assert "seed3 has no result" in output.err


def test_costs(tiny, capsys):
    assert main(["costs", "--backbone", tiny]) == 0
    rows = {
        cells[1].strip(): cells[2].strip()
        for line in capsys.readouterr().out.splitlines()
        if len(cells := line.split("|")) > 2
    }
    assert (rows["ZeroshotCLIP"], rows["CoOp"]) == ("0", "128")


@pytest.mark.parametrize(("command", "absent"), [("--help", "torch"), ("tree show tree.txt", "open_clip")])
def test_light_commands_load_no_model(data_root, command, absent):
    done = run(sys.executable, "-X", "importtime", "-m", "protect", *command.split(), cwd=data_root)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "protect.cli" in imported
    assert absent not in imported


def test_the_demo(tiny, capsys):
    assert main(["demo", "--backbone", tiny]) == 0
    output = capsys.readouterr().out
    assert "26 kinds of emoji in 4 levels" in output
    assert "HCA by name" in output

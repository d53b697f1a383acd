"""The commands of the methods' own repositories mean here what they mean there."""

import json
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
import yaml

from protect.cli import build_parser, main
from protect.configs.merge import BUNDLED, flatten, read_settings
from protect.research import settings_from
from protect.trainers.config import build_config
from protect.trainers.launch import launch
from protect.trainers.method import Step
from protect.trainers.optim import learning_rate
from tests.support import TAXONOMY, build_trainer, run, write_photos


def config_of(*arguments):
    return build_config(settings_from(build_parser().parse_args(["train", *map(str, arguments)])))


def write_pickled_tree(path, monkeypatch):
    """TAXONOMY as the release stores a tree: instances of its own classes, in a NumPy file."""
    monkeypatch.setitem(sys.modules, "treelibs", module := ModuleType("treelibs"))
    module.Tree, module.TreeNode = (type(name, (), {"__module__": "treelibs"}) for name in ("Tree", "TreeNode"))
    tree, parents = module.Tree(), {"root": None}
    for names in (line.split("/") for line in TAXONOMY):
        parents |= dict(zip(names, ["root", *names], strict=False))
    tree.nodes = {name: module.TreeNode() for name in parents}
    for index, (name, parent) in enumerate(parents.items()):
        vars(tree.nodes[name]).update(name=name, node_id=index, parent=parent)
    tree.leaf_nodes = {label: line.rpartition("/")[2] for label, line in enumerate(TAXONOMY)}
    np.save(path, tree)


@pytest.fixture
def release(tiny, tmp_path, monkeypatch):
    """A folder laid out as ProTeCt's release, and a function that writes its config with changes."""
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "prepro/raw/toys", TAXONOMY, 8)
    (lists := tmp_path / "prepro/data/toys").mkdir(parents=True)
    for split, indices in {"train": range(6), "test": range(6, 8)}.items():
        rows = [f"{folder}/{index}.png,{label}" for label, folder in enumerate(TAXONOMY) for index in indices]
        (lists / f"gt_{split}.txt").write_text("".join(f"{row},{number}\n" for number, row in enumerate(rows)))
    write_pickled_tree(lists / "tree.npy", monkeypatch)
    torch.save({0: [["animal", "vehicle", "tree"], [0, 0, 0, 0, 1, 2]]}, lists / "treecuts_25_multi.pkl")
    config = {
        "seed": 4,
        "model": {"arch": "coop", "name": tiny, "prec": "fp32", "n_ctx": 3, "ctx_init": "", "csc": False},
        "treecut_generator": {"arch": "treecut_generator", "dropout_rate": 0.3},
        "data": {"name": "toys", "data_root": "prepro/raw/toys", "batch_size": 5, "transform": "clip"},
        "data.sampler": {"name": "nshot", "nshot": 2},
        "optim": {"name": "sgd", "lr": 0.01, "max_epoch": 2, "lr_scheduler": "cosine", "use_scheduler": True},
        "optim.warmup_epoch": 1,
        "optim.warmup_type": "constant",
        "optim.warmup_cons_lr": 0.004,
        "loss": {"name": "ce", "lambda": 0.25},
        "exp": "mine/first",
    }

    def write(changes=None, without="?"):
        kept = {key: value for key, value in flatten(config) if not key.startswith(without)}
        Path("toys.yml").write_text(yaml.safe_dump(kept | (changes or {})))
        return "toys.yml"

    return write


def test_protects_own_command_on_its_own_layout(release):
    assert main(["train", "--config", release(), "--trial", "7"]) == 0
    folder = Path("runs/toys/coop/mine/first/trial_7")
    expected = {
        "TRAINER.NAME": "CoOp_ProTeCt",
        "SEED": 4,
        "TRAINER.COOP.N_CTX": 3,
        "TRAINER.PROTECT.BETA": 0.3,
        "TRAINER.PROTECT.LAMBDA": 0.25,
        "OPTIM.MOMENTUM": 0,
        "OPTIM.WEIGHT_DECAY": 0,
        "OPTIM.SCHEDULE_EVERY_BATCH": True,
    }
    assert read_settings(folder / "config.yaml").items() >= expected.items()
    log = (folder / "log.txt").read_text()
    assert "epoch [2/2] batch [3/3]" in log  # the last two images make a batch
    assert "on 1 published cuts" in log
    assert json.loads((folder / "metrics.json").read_text())["images"] == 12
    assert (
        main(["train", "--config", "toys.yml", "--eval-only", "--model-dir", str(folder), "--output-dir", "again"]) == 0
    )
    assert Path("again/metrics.json").read_text() == (folder / "metrics.json").read_text()
    # The rows that the release's own sampler picks from six, for labels 0 and 1.
    shots = (folder / "shots.csv").read_text().splitlines()[1:]
    assert [Path(row.split(",")[0]).stem for row in shots[:4]] == ["2", "5", "1", "5"]
    assert shots[0].endswith(",animal > mammal > dog")


def test_protects_plain_method_without_a_scheduler(release):
    cfg = config_of("--config", release({"optim.use_scheduler": False}, without="treecut_generator"))
    assert cfg.TRAINER.NAME == "CoOp"
    assert {learning_rate(cfg.OPTIM, step) for step in range(9)} == {0.004}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss.name": "bce"}, "loss.name must be ce"),
        ({"eval_freq": 5}, "eval_freq must be -1"),
        ({"data.rot": True}, "no config key data.rot"),
        ({"data.train": "lost.txt"}, "lost.txt is missing"),
        ({"data.train": "toys.yml"}, "Line 1 of toys.yml"),
        ({"data.hierarchy": "toys.yml"}, "toys.yml is not a tree"),
    ],
)
def test_what_protects_config_cannot_have(release, capsys, changes, message):
    assert main(["train", "--config", release(changes)]) == 1
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "path", sorted(BUNDLED.glob("*/few_shot/*/*.yml")), ids=lambda path: "/".join(path.parts[-4::3])
)
def test_protects_bundled_configs_find_either_layout(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, typed = path.parts[-4], Path("configs", path.relative_to(BUNDLED))
    cfg = config_of("--config", typed, "--trial", 2)
    assert (cfg.TRAINER.NAME, cfg.DATASET.NAME.lower()) == (path.stem.replace("+", "_"), name)
    assert (cfg.DATASET.NUM_SHOTS, Path(cfg.OUTPUT_DIR).parts[-2:]) == (16, (path.stem, "trial_2"))
    Path("prepro/raw", name).mkdir(parents=True)
    assert config_of("--config", typed).DATASET.NAME == "ProTeCtLists"


def test_protects_best_checkpoint_comes_before_its_last(settings, tmp_path):
    trainer = build_trainer(settings)
    (tmp_path / "theirs/ckpt").mkdir(parents=True)
    for name, value in {"best": 1.0, "last": 2.0}.items():
        torch.save({"model.prompt_learner.ctx": torch.full((16, 32), value)}, tmp_path / f"theirs/ckpt/{name}.pth")
    trainer.load_model(tmp_path / "theirs")
    assert trainer.model.ctx.unique().tolist() == [1]


@pytest.mark.parametrize("trainer", ["DAPT", "DAPT_ProTeCt"])
def test_dapts_own_command_gets_the_datasets_rates(trainer):
    files = [
        "--dataset-config-file",
        "configs/datasets/dtd.yaml",
        "--config-file",
        "configs/trainers/DAPT/vit_b16.yaml",
    ]
    cfg = config_of("--trainer", trainer, *files)
    assert (cfg.OPTIM.LR, cfg.TRAINER.DAPT.VIS_BETA, cfg.TRAINER.DAPT.TXT_BETA) == (20, 100, 0.01)
    assert config_of("--trainer", trainer, *files, "OPTIM.LR", 3).OPTIM.LR == 3
    assert config_of("--trainer", "CoOp", *files).OPTIM.LR == 0.0003


def test_dapts_kernel_width_and_dropout(settings):
    trainer = build_trainer(
        settings | {"TRAINER.NAME": "DAPT", "TRAINER.DAPT.TXT_RBF_T": 5, "TRAINER.DAPT.VIS_DROPOUT": 0.5}
    )
    method, text = trainer.model, torch.nn.functional.normalize(torch.randn(6, 24, device=trainer.device))
    method.before_training(trainer.shots)
    terms = method.terms(Step(trainer.shots.labels[:6], text, text, None, None))
    torch.testing.assert_close(terms["inter"].value, torch.pdist(text).square().mul(-5).exp().mean())
    twice = next(iter(trainer.test_loader))["img"][[0, 0]]
    assert not torch.allclose(*method.train().encode_images(twice), atol=1e-4)
    torch.testing.assert_close(*method.eval().encode_images(twice))


def test_dapts_prototype_step_trains_nothing(settings, tmp_path):
    settings |= {"TRAINER.NAME": "DAPT"}
    assert launch(settings | {"TRAINER.DAPT.PROTOTYPE_GEN": "True"}) == {}
    assert not (tmp_path / "run").exists()
    assert launch(settings | {"TRAINER.DAPT.PROTOTYPE_GEN": "False"})["images"] == 24
    assert "nothing to generate" in run("bash", "scripts/dapt/gen_prototype.sh", 0).stdout


@pytest.mark.parametrize(
    ("trainer", "key"),
    [
        ("KgCoOp", "TRAINER.COOP.W"),
        ("PromptSRC", "TRAINER.PROMPTSRC.GPA_MEAN"),
        ("ProGrad", "LOSS.LAMBDA"),
        ("DAPT", "TRAINER.DAPT.VIS_BETA"),
        ("CoOp_ProTeCt", "TRAINER.PROTECT.LAMBDA"),
    ],
)
def test_what_only_training_reads_does_not_block_a_test(settings, tmp_path, trainer, key):
    settings |= {"TRAINER.NAME": trainer, "OPTIM.MAX_EPOCH": 1}
    metrics = launch(settings | {key: 8})
    evaluation = {"EVAL.ONLY": True, "EVAL.MODEL_DIR": tmp_path / "run", "OUTPUT_DIR": tmp_path / "test"}
    assert launch(settings | evaluation | {key: 1}) == metrics
    assert read_settings(tmp_path / "test/config.yaml")[key] == 8


@pytest.mark.parametrize("trainer", ["CoOp", "CoCoOp"])
def test_ctx_init_true_pads_the_datasets_template(settings, backbone, trainer):
    key = f"TRAINER.{trainer.upper()}.CTX_INIT"
    cfg = build_config(settings | {"TRAINER.NAME": trainer, key: True, "DATASET.NAME": "DescribableTextures"})
    built = build_trainer(settings | {"TRAINER.NAME": trainer, key: "a photo of a"}).model
    assert len(built.ctx) == 4
    method = type(built).from_settings(dict(flatten(cfg)), backbone, ["dotted"])
    assert not method.ctx[:13].any()
    assert torch.equal(method.ctx[13:], backbone.text.embed(backbone.tokenizer.encode("a texture of")))


@pytest.mark.parametrize(
    ("recipe", "prompts"),
    [
        ("IVLP/vit_b16_c2_ep5_batch4_2+2ctx", {"ctx": (2, 32), "text": (2, 32), "image": (2, 48)}),
        ("IVLP/vit_b16_c2_ep5_batch4_4ctx_language_only", {"ctx": (4, 32), "text": (4, 32)}),
        ("VPT/vit_b16_c2_ep5_batch4_4", {"image": (8, 48)}),
    ],
)
def test_maples_baselines_train_and_read_their_checkpoints(settings, tmp_path, recipe, prompts):
    own = read_settings(f"configs/trainers/{recipe}.yaml")
    shallower = {key: min(value, 2) for key, value in own.items() if "PROMPT_DEPTH" in key}
    trainer = build_trainer(
        own | settings | shallower | {"TRAINER.NAME": recipe.partition("/")[0], "OPTIM.MAX_EPOCH": 1}
    )
    trainer.train()
    keys = {
        "ctx": ["prompt_learner.ctx"],
        "text": ["text_encoder.transformer.resblocks.1.VPT_shallow"],
        "image": ["image_encoder.VPT", "image_encoder.transformer.resblocks.1.VPT_shallow"],
    }
    learned = {key: torch.full(shape, 3.0) for part, shape in prompts.items() for key in keys[part]}
    torch.save({"state_dict": learned | {"image_encoder.proj": torch.ones(1)}}, tmp_path / "model.pth.tar-5")
    trainer.load_model(tmp_path, 5)
    assert all((parameter == 3).all() for parameter in trainer.model.parameters())

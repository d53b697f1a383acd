"""The arguments of the commands that run the papers' recipes."""

from argparse import REMAINDER, ArgumentParser
from pathlib import Path
from typing import Any

from protect.arguments.common import add_plugin, positive

# train.py's flags, with the config key that each sets.
TRAIN_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--root": ("DATASET.ROOT", {"help": "the folder that holds the datasets"}),
    "--output-dir": ("OUTPUT_DIR", {"help": "the run's folder"}),
    "--resume": ("RESUME", {"help": "a run to resume, if not the one in --output-dir"}),
    "--seed": ("SEED", {"type": int}),
    "--trainer": ("TRAINER.NAME", {"help": "such as CoOp or CoOp_ProTeCt"}),
    "--backbone": ("MODEL.BACKBONE.NAME", {"help": "such as ViT-B/16"}),
    "--transforms": ("INPUT.TRANSFORMS", {"nargs": "+"}),
    "--eval-only": ("EVAL.ONLY", {"action": "store_const", "const": True, "help": "test a model and exit"}),
    "--model-dir": ("EVAL.MODEL_DIR", {"help": "the model for --eval-only, ours or upstream's"}),
    "--load-epoch": ("EVAL.LOAD_EPOCH", {"type": int}),
    "--head": ("MODEL.HEAD.NAME", {"help": "accepted, without effect"}),
    "--source-domains": ("DATASET.SOURCE_DOMAINS", {"nargs": "+", "help": "accepted, without effect"}),
    "--target-domains": ("DATASET.TARGET_DOMAINS", {"nargs": "+", "help": "accepted, without effect"}),
}


def _add_train_arguments(parser: ArgumentParser) -> None:
    for flag, (key, options) in TRAIN_FLAGS.items():
        parser.add_argument(flag, dest=key, **options)
    parser.add_argument("--config-file", "--config", help="the trainer's recipe, or a config of ProTeCt's release")
    parser.add_argument("--trial", help="with a config of ProTeCt's release, the number in the run's folder name")
    parser.add_argument("--dataset-config-file", help="the dataset's settings")
    parser.add_argument("--no-train", action="store_true", help="build the trainer and exit")
    add_plugin(parser)
    parser.add_argument("opts", nargs=REMAINDER, metavar="KEY VALUE", help="settings, which win over all else")


def add_commands(add: Any) -> None:
    _add_train_arguments(add("train", "research:train", "run a recipe, with the arguments of CoOp's train.py"))

    sweep = add("sweep", "research:sweep", "run a recipe over values of one key, and plot the results")
    sweep.add_argument("--vary", required=True, nargs=2, metavar=("KEY", "A,B,C"))
    sweep.add_argument("--seeds", default="1,2,3", metavar="1,2,3")
    sweep.add_argument("--base-to-new", action="store_true", help="train on base classes and test on new ones too")
    _add_train_arguments(sweep)

    results = add("results", "results:run", "mean and spread over seeds, of our runs and upstream's logs")
    results.add_argument("folders", nargs="+", type=Path)
    results.add_argument("--json", action="store_true")

    costs = add("costs", "costs:run", "each method's parameters, FLOPs and time for a test batch")
    costs.add_argument("--backbone", default="ViT-B/16")
    costs.add_argument("--batch-size", type=positive, default=8)

    download = add("download", "research:download", "fetch what can be fetched of benchmark datasets")
    download.add_argument("datasets", nargs="+", metavar="NAME", help="such as Cifar100 or oxford_pets")
    download.add_argument("--root", type=Path, default=Path("data"))

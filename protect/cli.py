"""The `protect` command's arguments. Nothing heavy is imported until a command runs."""

import gc
import io
import os
import sys
import warnings
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from protect.version import VERSION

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
IMAGES_HELP = "a folder of class folders, nested or flat, or a CSV list of path and label"


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _add_train_arguments(parser: ArgumentParser) -> None:
    for flag, (key, options) in TRAIN_FLAGS.items():
        parser.add_argument(flag, dest=key, **options)
    parser.add_argument("--config-file", help="the trainer's recipe")
    parser.add_argument("--dataset-config-file", help="the dataset's settings")
    parser.add_argument("--no-train", action="store_true", help="build the trainer and exit")
    _add_plugin(parser)
    parser.add_argument("opts", nargs=REMAINDER, metavar="KEY VALUE", help="settings, which win over all else")


def _add_plugin(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="a file or module with trainers or datasets"
    )


def _add_settings(parser: ArgumentParser) -> None:
    parser.add_argument("--trainer", metavar="NAME")
    parser.add_argument("--backbone", metavar="NAME")
    parser.add_argument("--set", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"), help="a config key")
    _add_plugin(parser)


def _add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a saved model, a run's folder, or an upstream checkpoint")
    parser.add_argument("--tree", metavar="FILE", help="another tree than the model's own")
    _add_settings(parser)


def _add_force(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace an earlier output")


def _add_own_data_commands(add: Any) -> None:
    demo = add("demo", "demo:run", "train on emoji and compare with zero-shot CLIP, in a minute or two")
    demo.add_argument("--backbone", metavar="NAME")

    fit = add("fit", "commands:fit", "train a classifier on your own images")
    fit.add_argument("images", nargs="?", help=f"{IMAGES_HELP}; without any, the model is zero-shot")
    fit.add_argument("--out", required=True, type=Path, metavar="MODEL", help="the folder to save the model in")
    fit.add_argument("--tree", metavar="FILE|wordnet", help="the taxonomy, if the folders are not it")
    fit.add_argument("--shots", type=positive, metavar="K", help="train on at most K images a class")
    fit.add_argument("--preset", choices=("fast", "best"), default="fast")
    fit.add_argument("--seed", type=int, default=1)
    _add_settings(fit)
    _add_force(fit)

    predict = add("predict", "commands:predict", "label images")
    _add_model(predict)
    predict.add_argument("images", nargs="+", help="image files, or folders to search")
    among = predict.add_mutually_exclusive_group()
    among.add_argument("--labels", nargs="+", metavar="LABEL", help="choose among these, of any granularity")
    among.add_argument("--depth", type=positive, metavar="N", help="answer at this level; the top one is 1")
    among.add_argument("--under", metavar="NODE", help="choose among this node's leaves")
    predict.add_argument("--accuracy", type=float, help="answer as finely as this accuracy allows, such as 0.95")
    predict.add_argument("--top", type=positive, default=1, metavar="K", help="list K labels an image")
    predict.add_argument("--format", choices=("table", "csv", "jsonl"), default="table")

    evaluate = add("evaluate", "commands:evaluate", "measure a model on labelled images")
    _add_model(evaluate)
    evaluate.add_argument("images", help=IMAGES_HELP)
    evaluate.add_argument("--json", action="store_true", help="print every figure as JSON")
    evaluate.add_argument("--report", type=Path, metavar="FILE.html", help="also write a page to explore")

    calibrate = add(
        "calibrate", "commands:calibrate", "calibrate a model on labelled images that it was not trained on"
    )
    _add_model(calibrate)
    calibrate.add_argument("images", help=IMAGES_HELP)
    calibrate.add_argument("--out", required=True, type=Path, metavar="MODEL", help="the folder to save the model in")
    _add_force(calibrate)

    tree = add("tree", None, "show, build or convert a taxonomy").add_subparsers(required=True, metavar="ACTION")
    show = add("show", "tree_commands:show", "draw a tree", tree)
    show.add_argument("source", help="a tree file, nested image folders or a saved model")
    show.add_argument("--depth", type=positive, metavar="N")
    build = add("build", "tree_commands:build", "make a tree over class names or wnids with WordNet", tree)
    build.add_argument("source", nargs="?", help="a folder of class folders, or a file with a class a line")
    build.add_argument("--dataset", metavar="NAME", help="take a benchmark dataset's classes instead")
    build.add_argument("--root", default="data", help="the folder that holds the datasets")
    build.add_argument("--out", type=Path, metavar="FILE", help="the tree file to write; without it, it is drawn")
    build.add_argument("--senses", type=Path, metavar="FILE.csv", help="senses to keep to; written if it is new")
    _add_force(build)
    convert = add("convert", "tree_commands:convert", "rewrite a tree in another format", tree)
    convert.add_argument("source")
    convert.add_argument("out", type=Path, help="ends in .txt, .csv, .tsv, .xlsx, .json or .yaml")
    _add_force(convert)


def _add_research_commands(add: Any) -> None:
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

    cache = add("cache", "commands:cache", "list or clear the cached image features")
    cache.add_argument("action", choices=("list", "clear"))


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("protect", description="Tune CLIP so that its answers hold at every level of a taxonomy.")
    parser.add_argument("--version", action="version", version=f"protect-clip {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, handler: str | None, summary: str, group: Any = commands) -> ArgumentParser:
        command = group.add_parser(name, help=summary, description=summary)
        command.set_defaults(handler=handler)
        return command

    _add_own_data_commands(add)
    _add_research_commands(add)
    return parser


def _import_handler(name: str) -> Callable[[Namespace], int | None]:
    """Importing PyTorch makes objects that last to the end. Searching them for garbage slows the start."""
    module, function = name.split(":")
    gc.disable()
    try:
        return getattr(import_module(f"protect.{module}"), function)
    finally:
        gc.enable()  # not `freeze`, after which Triton reports leaks at exit


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    arguments = build_parser().parse_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # of large photos and odd metadata, which are read
            return _import_handler(arguments.handler)(arguments) or 0
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, FloatingPointError) as error:
        if os.environ.get("PROTECT_DEBUG"):
            raise
        named = isinstance(error, OSError) and error.filename
        print("error:", f"{error.filename}: {error.strerror}" if named else error, file=sys.stderr)  # type: ignore[union-attr]
        return 1

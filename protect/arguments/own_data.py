"""The arguments of the commands for a user's own images."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from protect.arguments.common import add_force, add_plugin, positive
from protect.arguments.reading import add_reading_options

IMAGES_HELP = "a folder of class folders, nested or flat, or a CSV list of path and label"


def _add_settings(parser: ArgumentParser, skipping: bool = True) -> None:
    parser.add_argument("--trainer", metavar="NAME")
    parser.add_argument("--backbone", metavar="NAME")
    parser.add_argument("--set", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"), help="a config key")
    add_plugin(parser)
    _add_encoding(parser, skipping)


def _add_encoding(parser: ArgumentParser, skipping: bool = True) -> None:
    parser.add_argument("--device", default="auto", metavar="NAME", help="auto, cpu, cuda, cuda:N or mps")
    parser.add_argument("--batch-size", type=positive, default=32, metavar="N", help="images to encode at a time")
    add_reading_options(parser, skipping)


def add_model(parser: ArgumentParser, skipping: bool = True) -> None:
    parser.add_argument("model", type=Path, help="a saved model, a run's folder, or an upstream checkpoint")
    parser.add_argument("--tree", metavar="FILE", help="another tree than the model's own")
    parser.add_argument(
        "--rename",
        nargs=2,
        action="append",
        default=[],
        metavar=("OLD", "NEW"),
        help="a class that has a new name",
    )
    parser.add_argument("--drop", action="append", default=[], metavar="NAME", help="a class whose photos to forget")
    _add_settings(parser, skipping)


def add_commands(add: Any) -> None:
    demo = add("demo", "demo:run", "train on emoji and compare with zero-shot CLIP, in a minute or two")
    demo.add_argument("--backbone", metavar="NAME")

    fit = add("fit", "commands:fit", "train a classifier on your own images")
    fit.add_argument("images", nargs="?", help=f"{IMAGES_HELP}; without any, the model is zero-shot")
    fit.add_argument("--out", required=True, type=Path, metavar="MODEL", help="the folder to save the model in")
    fit.add_argument("--tree", metavar="FILE|wordnet", help="the taxonomy, if the folders are not it")
    fit.add_argument(
        "--unlabelled", "--unlabeled", action="append", metavar="FOLDER", help="also learn from images without labels"
    )
    fit.add_argument("--shots", type=positive, metavar="K", help="train on at most K images a class")
    fit.add_argument("--preset", choices=("fast", "best"), default="fast")
    fit.add_argument("--seed", type=int, default=1)
    fit.add_argument(
        "--class-prior", choices=("even", "training"), default="even", help="how common each class is taken to be"
    )
    fit.add_argument(
        "--no-calibration", dest="calibrate", action="store_false", help="keep no image out of the training"
    )
    _add_settings(fit)
    add_force(fit)

    predict = add("predict", "commands:predict", "label images")
    add_model(predict, skipping=False)
    predict.add_argument("images", nargs="+", help="image files, or folders to search")
    among = predict.add_mutually_exclusive_group()
    among.add_argument("--labels", nargs="+", metavar="LABEL", help="choose among these, of any granularity")
    among.add_argument("--depth", type=positive, metavar="N", help="answer at this level; the top one is 1")
    among.add_argument("--under", metavar="NODE", help="choose among this node's leaves")
    predict.add_argument("--accuracy", type=float, help="answer as finely as this accuracy allows, such as 0.95")
    predict.add_argument("--top", type=positive, default=1, metavar="K", help="list K labels an image")
    predict.add_argument("--cache", action="store_true", help="keep the features, for asking about these images again")
    predict.add_argument(
        "--sort-into", type=Path, metavar="FOLDER", help="also copy each image into its answer's folder"
    )
    predict.add_argument("--link", action="store_true", help="sort symbolic links instead of copies")
    predict.add_argument("--format", choices=("table", "csv", "jsonl"), default="table")

    evaluate = add("evaluate", "commands:evaluate", "measure a model on labelled images")
    add_model(evaluate)
    evaluate.add_argument("images", help=IMAGES_HELP)
    evaluate.add_argument("--json", action="store_true", help="print every figure as JSON")
    evaluate.add_argument("--report", type=Path, metavar="FILE.html", help="also write a page to explore")

    calibrate = add(
        "calibrate", "commands:calibrate", "calibrate a model on labelled images that it was not trained on"
    )
    add_model(calibrate)
    calibrate.add_argument("images", help=IMAGES_HELP)
    calibrate.add_argument("--out", required=True, type=Path, metavar="MODEL", help="the folder to save the model in")
    add_force(calibrate)

    _add_living_commands(add)

    cache = add("cache", "commands:cache", "list or clear the cached image features")
    cache.add_argument("action", choices=("list", "clear"))


def _add_living_commands(add: Any) -> None:
    inspect = add("inspect", "living_commands:inspect", "find misfiled photos, copies, outliers and thin classes")
    inspect.add_argument("images", help=IMAGES_HELP)
    inspect.add_argument("--against", metavar="OTHER", help="a folder or list, such as a test set, to compare with")
    inspect.add_argument("--tree", metavar="FILE|wordnet", help="the taxonomy, if the folders are not it")
    inspect.add_argument("--json", action="store_true", help="print every finding as JSON")
    inspect.add_argument("--report", type=Path, metavar="FILE.html", help="also write a page that shows the photos")
    inspect.add_argument("--backbone", metavar="NAME")
    _add_encoding(inspect)

    suggest = add("suggest", "living_commands:suggest", "list the photos that are most worth labelling next")
    add_model(suggest, skipping=False)
    suggest.add_argument("images", nargs="+", help="unlabelled image files, or folders to search")
    suggest.add_argument("--count", type=positive, default=50, metavar="N", help="how many to list (default: 50)")
    suggest.add_argument("--out", type=Path, metavar="FILE", help="a .csv, .tsv or .xlsx file, instead of printing CSV")
    add_force(suggest)

    update = add("update", "living_commands:update", "add photos, and add, rename, move or drop classes")
    add_model(update)
    update.add_argument("images", nargs="?", help=f"new or corrected photos: {IMAGES_HELP}")
    update.add_argument("--out", required=True, type=Path, metavar="MODEL", help="the folder to save the model in")
    add_force(update)

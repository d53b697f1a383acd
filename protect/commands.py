"""The commands for a user's own images: fit, predict, evaluate, calibrate and cache."""

import csv
import json
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from tempfile import mkdtemp
from typing import Any, TypeVar

from tqdm import tqdm

from protect.arguments.reading import reading_from
from protect.classifier.prediction import Prediction
from protect.classifier.saved_model import DESCRIPTION_FILE
from protect.classifier.sharing import as_one_job
from protect.destination import check_destination
from protect.distributed import is_writer
from protect.encoders.cache import cache_files, cache_folder
from protect.findings import advice_of, headline, warnings_of
from protect.hierarchy.files.cells import escape
from protect.hierarchy.tree import PATH_SEPARATOR, Tree, suggestion
from protect.model import Model
from protect.opening import load
from protect.sorting import check_apart, file_photo
from protect.terminal import format_table
from protect.trainers.plugins import load_plugins

Result = TypeVar("Result")


def _shared(command: Callable[[Namespace], Result]) -> Callable[[Namespace], Result]:
    """Under torchrun, the processes share the images out, and one of them writes."""

    def run(arguments: Namespace) -> Result:
        with as_one_job(arguments.device != "cpu"):
            return command(arguments)

    return run


def _settings(arguments: Namespace) -> dict[str, Any]:
    load_plugins(arguments.plugin)
    flags = {"TRAINER.NAME": arguments.trainer, "MODEL.BACKBONE.NAME": arguments.backbone}
    return {key: value for key, value in flags.items() if value} | dict(arguments.set)


def open_model(arguments: Namespace, only_to_predict: bool = False) -> Model:
    tree, labels = arguments.tree, getattr(arguments, "labels", None)
    if labels and not tree and not (arguments.model / DESCRIPTION_FILE).exists():
        tree = Tree.flat(list(dict.fromkeys(labels)))  # an upstream checkpoint has no classes of its own
    options = {name: getattr(arguments, name) for name in ("drop", "device", "batch_size")}
    options |= {"rename": dict(arguments.rename), "reading": reading_from(arguments)}
    return load(arguments.model, tree, _settings(arguments), only_to_predict=only_to_predict, **options)


def save_model(model: Model, arguments: Namespace) -> None:
    if not is_writer():
        return
    try:
        model.save(arguments.out, arguments.force)
    except OSError as error:  # it may have taken hours
        model.save(refuge := mkdtemp(prefix="protect-model-"))
        raise OSError(f"{error} The model was saved in {refuge} instead.") from error
    print(f"Saved the model in {arguments.out}")


@_shared
def fit(arguments: Namespace) -> None:
    from protect import fitting  # the other commands start without the trainers

    check_destination(arguments.out, arguments.force)
    names = "unlabelled", "shots", "preset", "seed", "class_prior", "calibrate", "device", "batch_size"
    options = {name: getattr(arguments, name) for name in names}
    options["reading"] = reading_from(arguments)
    save_model(fitting.fit(arguments.images, arguments.tree, settings=_settings(arguments), **options), arguments)


def _printer(output_format: str, is_ranked: bool, is_hedged: bool) -> Callable[[Prediction], None]:
    def as_jsonl(result: Prediction) -> None:
        row = {"image": result.image} | asdict(result)
        print(json.dumps(row if is_ranked else {key: row[key] for key in row if key != "top"}, ensure_ascii=False))

    def as_csv(result: Prediction) -> None:
        for rank, entry in enumerate(result.top, 1):
            texts = map(escape, (str(result.image), entry.label, PATH_SEPARATOR.join(entry.path)))
            writer.writerow([*texts, f"{entry.probability:.6f}", rank, result.scoring, str(result.familiar).lower()])

    def as_table(result: Prediction) -> None:
        for rank, entry in enumerate(result.top):
            image = " " * len(str(result.image)) if rank else result.image
            label = PATH_SEPARATOR.join(entry.path) or entry.label
            if not (result.familiar or rank):
                label = f"{label} (of no known leaf)" if is_hedged else f"none of these (nearest: {label})"
            print(f"{image}  {entry.probability:6.1%}  {label}")

    writer = csv.writer(sys.stdout, lineterminator="\n")
    if output_format == "csv":
        writer.writerow(["image", "label", "path", "probability", "rank", "scoring", "familiar"])
    return {"jsonl": as_jsonl, "csv": as_csv, "table": as_table}[output_format]


@_shared
def predict(arguments: Namespace) -> int:
    if arguments.sort_into:
        check_apart(arguments.sort_into, arguments.images)
    elif arguments.link:
        raise ValueError("--link goes with --sort-into.")
    model = open_model(arguments, only_to_predict=True)
    options = {name: getattr(arguments, name) for name in ("labels", "depth", "under", "accuracy", "top", "cache")}
    results = model.stream(arguments.images, **options)
    if outside := [label for label in arguments.labels or () if not model.tree.matches(label)]:
        hint = suggestion(outside[0], model.tree.names[1:])
        print(f"All labels are scored by name, because {outside[0]!r} is not in the tree.{hint}", file=sys.stderr)
    show, unreadable = _printer(arguments.format, arguments.top > 1, arguments.accuracy is not None), 0
    # On a terminal the answers are the progress.
    hides_bar = sys.stdout.isatty() or not sys.stderr.isatty()
    for result in tqdm(results, "Predicting", leave=False, unit=" images", delay=2, disable=hides_bar):
        if isinstance(result, Prediction):
            show(result)
            if arguments.sort_into and is_writer():
                file_photo(result, arguments.sort_into, arguments.link)
        else:
            tqdm.write(f"error: {result}", sys.stderr)
            unreadable += 1
    return int(unreadable > 0)


@_shared
def evaluate(arguments: Namespace) -> None:
    if arguments.report:
        from protect.pages import check_report_path

        check_report_path(arguments.report)
    metrics = open_model(arguments).evaluate(
        arguments.images, arguments.report if is_writer() else None, reading_from(arguments)
    )
    if arguments.json:
        print(json.dumps(metrics, indent=2, ensure_ascii=False))
        return
    depths = [
        [str(row["depth"]), *("" if row[key] is None else f"{row[key]:.1f}%" for key in ("by_tree", "by_name"))]
        for row in metrics["by_depth"]
    ]
    promises = [
        [
            f"{row['promised'] / 100:g}",
            f"{row['accuracy']:.1f}%",
            f"{row['leaf_share']:.1f}%",
            f"{row['mean_depth']:.2f}",
        ]
        for row in metrics["promises"]
    ]
    weakest = sorted((row for row in metrics["by_node"] if row["accuracy"] < 100), key=lambda row: row["accuracy"])[:5]
    nodes = [[PATH_SEPARATOR.join(row["path"][-3:]), f"{row['accuracy']:.1f}%", str(row["images"])] for row in weakest]
    tables = [
        headline(metrics),
        (["depth", "by tree", "by name"], depths),
        (["--accuracy", "reached", "leaves", "mean depth"], promises),
        (["weakest nodes", "accuracy", "images"], nodes),
    ]
    findings = [*warnings_of(metrics), *advice_of(metrics)]
    print(*(format_table(header, rows) for header, rows in tables if rows), *findings, sep="\n\n")


def calibrate(arguments: Namespace) -> None:
    check_destination(arguments.out, arguments.force)
    model = open_model(arguments)
    model.calibrate(arguments.images, reading_from(arguments))
    print(model.describe_calibration(), file=sys.stderr)
    save_model(model, arguments)


def cache(arguments: Namespace) -> None:
    sizes = {path: path.stat().st_size / 1e6 for path in cache_files()}
    if arguments.action == "clear":
        for path in sizes:
            path.unlink()
        for name in ("fits", "backbones"):
            shutil.rmtree(cache_folder() / name, ignore_errors=True)
    elif sizes:
        print(format_table(["features", "MB"], [[path.name, f"{size:.1f}"] for path, size in sizes.items()]))
    print(f"{'Cleared ' if arguments.action == 'clear' else ''}{sum(sizes.values()):.1f} MB in {cache_folder()}")

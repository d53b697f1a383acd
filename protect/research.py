"""The commands for benchmark datasets: train, sweep and download."""

import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from protect.arguments.research import TRAIN_FLAGS
from protect.configs.merge import canonical, coerce, read_settings
from protect.configs.protect_release import from_release, is_release_config
from protect.datasets.registry import DATASET_REGISTRY, dataset_name
from protect.results import Scores, Summary, base_and_new, scores_of, summary_table
from protect.trainers.launch import launch


def settings_from(arguments: Namespace) -> dict[str, Any]:
    """Upstream's order, in which the last wins: the dataset's file, the trainer's, flags, KEY VALUE pairs."""
    settings: dict[str, Any] = {}
    for file in filter(None, (arguments.dataset_config_file, arguments.config_file)):
        settings |= read_settings(file)
    if is_release_config(settings):
        settings = from_release(settings, arguments.trial or "1")
    elif arguments.trial:
        raise ValueError("--trial goes with a config of ProTeCt's release. For others, use --seed and --output-dir.")
    flags = {key: getattr(arguments, key) for key, _ in TRAIN_FLAGS.values()}
    settings |= canonical({key: value for key, value in flags.items() if value not in (None, "")})
    words = arguments.opts
    if len(words) % 2 or any(key.startswith("-") for key in words[::2]):
        raise ValueError(f"Settings come after every flag, in KEY VALUE pairs. These do not: {' '.join(words)}")
    return settings | canonical(dict(zip(words[::2], words[1::2], strict=True)))


def train(arguments: Namespace) -> None:
    launch(settings_from(arguments), arguments.plugin, build_only=arguments.no_train)


def sweep(arguments: Namespace) -> None:
    (key, values), settings = arguments.vary, settings_from(arguments)
    if coerce("TEST.NO_TEST", settings.get("TEST.NO_TEST", False), False):
        raise ValueError("A sweep compares the results of tests, so it cannot run with TEST.NO_TEST.")
    folder = Path(settings.get("OUTPUT_DIR", "output")) / key
    summary: Summary = defaultdict(lambda: defaultdict(list))
    for value in values.split(","):
        for seed in arguments.seeds.split(","):
            point = settings | canonical({key: value, "SEED": seed})
            with redirect_stdout(sys.stderr):
                scores = _run_point(point, folder / value.replace("/", "-"), arguments)
            for column, score in scores.items():
                summary[value][column].append(score)
    table = summary_table(summary, key)
    (folder / "results.md").write_text(table + "\n", encoding="utf-8")
    _plot(summary, key, folder / "results.png")
    print(table)
    print(f"The plot is {folder / 'results.png'}", file=sys.stderr)


def _run_point(settings: Mapping[str, Any], folder: Path, arguments: Namespace) -> Scores:
    def run(part: str, extra: dict[str, Any]) -> Scores:
        output = folder / part / f"seed{settings['SEED']}"
        return scores_of(launch({**settings, **extra, "OUTPUT_DIR": str(output)}, arguments.plugin))

    if not arguments.base_to_new:
        return run("", {})
    base = run("train_base", {"DATASET.SUBSAMPLE_CLASSES": "base"})
    trained = str(folder / "train_base" / f"seed{settings['SEED']}")
    new = run("test_new", {"DATASET.SUBSAMPLE_CLASSES": "new", "EVAL.ONLY": True, "EVAL.MODEL_DIR": trained})
    return base_and_new(base["leaf accuracy"], new["leaf accuracy"])


def _plot(summary: Summary, key: str, path: Path) -> None:
    from matplotlib.figure import Figure

    shared = set.intersection(*map(set, summary.values()))
    columns = [column for column in next(iter(summary.values())) if column in shared and "by tree" not in column]
    figure = Figure(figsize=(3 * len(columns), 2.6), layout="constrained")
    for axes, column in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True):
        seeds: Sequence[list[float]] = [group[column] for group in summary.values()]
        axes.errorbar(list(summary), list(map(fmean, seeds)), list(map(pstdev, seeds)), marker="o", capsize=3)
        axes.set(title=f"{column} (%)", xlabel=key)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def download(arguments: Namespace) -> int:
    datasets = [DATASET_REGISTRY.get(dataset_name(name)) for name in arguments.datasets]
    failures = 0
    for dataset in datasets:
        try:
            if not hasattr(dataset, "download"):
                raise ValueError("it has no source to download from.")
            dataset.download(arguments.root)
            print(f"{dataset.__name__} is ready in {arguments.root}")
        except (OSError, ValueError) as error:
            print(f"error: {dataset.__name__}: {error}", file=sys.stderr)
            failures += 1
    return int(failures > 0)

"""Mean and spread over seeds, from our `metrics.json` files and upstream's logs alike."""

import json
import os
import re
import sys
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, harmonic_mean, pstdev
from typing import Any

from protect.configs.defaults import INCIDENTAL
from protect.hierarchy.metrics import scores_of
from protect.terminal import format_table
from protect.trainers.records import LOG_FILE, METRICS_FILE, recorded_settings

Scores = dict[str, float]
Summary = dict[str, dict[str, list[float]]]  # group -> column -> one value a seed

SEED_FOLDER = re.compile(r"seed\d+|trial_\d+")
SEED_KEYS = ("SEED", "EVAL.MODEL_SHA256")  # what tells the runs of one experiment apart
# The arguments that Dassl lists at the top of its log, under our keys where we have one.
UPSTREAM_ARGUMENTS = {"trainer": "TRAINER.NAME", "config_file": "--config-file", "opts": "opts"}


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    scores: Scores | None  # None until it has finished, and empty if it was not tested

    @property
    def experiment(self) -> dict[str, str]:
        """The settings that seeds must share. A path among them may lead to each seed's own file."""
        shared = {key: value for key, value in self.settings.items() if key not in INCIDENTAL and key not in SEED_KEYS}
        return {key: SEED_FOLDER.sub("seed*", str(value)) for key, value in shared.items()}


def base_and_new(base: float, new: float) -> Scores:
    return {"base": base, "new": new, "harmonic mean": harmonic_mean([base, new])}


def _note(message: str) -> None:
    print(message, file=sys.stderr)


def _run_folders(roots: Iterable[Path]) -> Iterator[Path]:
    """Each folder with a log, once. Links are followed last, so that a run keeps its own name where it can."""
    pending, seen = deque(roots), set()
    while pending:
        root = pending.popleft()
        for folder, subfolders, files in os.walk(root):
            if (real := Path(folder).resolve()) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            if LOG_FILE in files:
                yield Path(folder)
            subfolders.sort()
            links = filter(Path.is_symlink, (Path(folder, name) for name in subfolders))
            pending.extend(link for link in links if not real.is_relative_to(link.resolve()))


def _read_metrics(path: Path) -> Scores | None:
    if not path.is_file():
        return None
    with suppress(ValueError, TypeError, AttributeError):
        metrics = json.loads(path.read_bytes())
        scores = {column: float(value) for column, value in scores_of(metrics).items()}
        if metrics == {} or ("leaf accuracy" in scores and all(0 <= value <= 100 for value in scores.values())):
            return scores
    _note(f"{path} does not hold a run's metrics, and is passed over.")
    return None


def _read_log(folder: Path) -> Run:
    log = (folder / LOG_FILE).read_text(encoding="utf-8", errors="replace")
    arguments = re.findall(rf"^({'|'.join(UPSTREAM_ARGUMENTS)}): (.*)$", log, flags=re.MULTILINE)
    settings = {UPSTREAM_ARGUMENTS[name]: value for name, value in arguments}
    # Results before the end of training are on validation images. A log with no training is a test.
    *before, after = re.split(r"^Finish(?:ed)? training$", log, flags=re.MULTILINE)
    if not before and re.search(r"^epoch \[", log, flags=re.MULTILINE):
        return Run(folder, settings, None)
    if found := re.findall(r"^\* accuracy: (\d+\.?\d*)%", after, flags=re.MULTILINE):
        return Run(folder, settings, {"leaf accuracy": float(found[-1])})
    return Run(folder, settings, None)


def _read_run(folder: Path) -> Run:
    settings, scores = recorded_settings(folder), _read_metrics(folder / METRICS_FILE)
    return Run(folder, settings, scores) if settings or scores else _read_log(folder)


def _without_repeats(seeds: Iterable[Run]) -> Iterator[Run]:
    first_with: dict[object, Run] = {}
    for run in seeds:
        identity = str([run.settings.get(key) for key in SEED_KEYS]) if "SEED" in run.settings else run.folder
        if (first := first_with.setdefault(identity, run)) is run:
            yield run
        else:
            _note(f"{run.folder} has the seed of {first.folder}, and is left out.")


def _experiments(runs: Iterable[Run]) -> Iterator[tuple[str, list[Run]]]:
    """Seeds of one folder go together, unless their settings differ. Then the name says how."""
    by_folder = defaultdict(list)
    for run in runs:
        by_folder[run.folder.parent if SEED_FOLDER.fullmatch(run.folder.name) else run.folder].append(run)
    for folder, siblings in by_folder.items():
        experiments, by_name = [run.experiment for run in siblings], defaultdict(list)
        for run, own in zip(siblings, experiments, strict=True):
            differing = [key for key in own if any(other.get(key, own[key]) != own[key] for other in experiments)]
            details = ", ".join(f"{key} {own[key]}" for key in sorted(differing))
            by_name[f"{folder} ({details})" if details else str(folder)].append(run)
        yield from by_name.items()


def _with_base(run: Run, scores_in: Mapping[Path, Scores]) -> Scores:
    """A run on the new classes gains the figures that need its base run too."""
    scores, parts = scores_in[run.folder], run.folder.parts
    if "test_new" not in parts:
        return scores
    beside_training = [part.removesuffix("_eval") for part in parts]  # TCP's script tests into a folder apart
    for place in (parts, beside_training):
        for name in ("test_base", "train_base"):
            if base := scores_in.get(Path(*(name if part == "test_new" else part for part in place))):
                return scores | base_and_new(base["leaf accuracy"], scores["leaf accuracy"])
    return scores


def collect(folders: Sequence[Path]) -> Summary:
    """Runs named `seed1`, `seed2`... are grouped by their parent; `train_base` and `test_new` runs are paired."""
    for folder in folders:
        if not any(_run_folders([folder])):
            raise FileNotFoundError(f"There is no run in {folder}: it has no {LOG_FILE} at any depth.")
    runs = [_read_run(folder) for folder in _run_folders(folders)]
    for run in runs:
        if not run.scores:
            state = "has no result" if run.scores is None else "was trained without a test"
            _note(f"{run.folder} {state}, and is left out.")
    if all(run.scores is None for run in runs):
        raise ValueError("None of the runs has finished.")

    scores_in = {run.folder: run.scores for run in runs if run.scores}
    summary: Summary = defaultdict(lambda: defaultdict(list))
    for name, seeds in _experiments(run for run in runs if run.scores):
        for run in _without_repeats(seeds):
            for column, value in _with_base(run, scores_in).items():
                summary[name][column].append(value)
    return summary


def spread(values: Sequence[float]) -> str:
    """The population's standard deviation, as upstream reports it."""
    return f"{fmean(values):.2f} ± {pstdev(values):.2f}" if len(values) > 1 else f"{values[0]:.2f}"


def summary_table(summary: Summary, heading: str = "run") -> str:
    columns = list(dict.fromkeys(column for group in summary.values() for column in group))
    rows = [
        [name, str(max(map(len, group.values()))), *(spread(group[c]) if c in group else "" for c in columns)]
        for name, group in summary.items()
    ]
    return format_table([heading, "seeds", *columns], rows)


def run(arguments: Namespace) -> None:
    summary = collect(arguments.folders)
    if arguments.json:
        print(json.dumps(summary, indent=2))
    elif summary:
        print(summary_table(summary))

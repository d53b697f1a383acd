"""Mean and spread over seeds, from our `metrics.json` files and upstream's logs alike."""

import json
import re
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean, harmonic_mean, pstdev
from typing import Any

from protect.terminal import format_table

Scores = dict[str, float]
Summary = dict[str, dict[str, list[float]]]  # group -> column -> one value a seed


def scores_of(metrics: Mapping[str, Any]) -> Scores:
    scores = {"leaf accuracy": metrics["leaf_accuracy"]} if "leaf_accuracy" in metrics else {}
    for scoring in ("by_name", "by_tree"):
        for name, value in metrics.get(scoring, {}).items():
            scores[f"{name.upper()} {scoring.replace('_', ' ')}"] = value
    return scores


def base_and_new(base: float, new: float) -> Scores:
    return {"base": base, "new": new, "harmonic mean": harmonic_mean([base, new])}


def _read_run(folder: Path) -> Scores:
    if (folder / "metrics.json").exists():
        return scores_of(json.loads((folder / "metrics.json").read_bytes()))
    if (folder / "config.yaml").exists():  # ours, and unfinished
        return {}
    log = (folder / "log.txt").read_text(encoding="utf-8", errors="replace")
    # Results before the end of training are on validation images. A log with no training is a test.
    *before, after = re.split(r"^Finish(?:ed)? training$", log, flags=re.MULTILINE)
    if not before and re.search(r"^epoch \[", log, flags=re.MULTILINE):
        return {}
    found = re.findall(r"^\* accuracy: ([\d.eE+-]+)%", after, flags=re.MULTILINE)
    return {"leaf accuracy": float(found[-1])} if found else {}


def collect(folders: Iterable[Path]) -> Summary:
    """Runs named `seed...` are grouped by their parent; `train_base` and `test_new` runs are paired."""
    runs: dict[Path, Scores] = {}
    for folder in folders:
        logs = sorted(folder.rglob("log.txt"))
        if not logs:
            raise FileNotFoundError(f"There is no run in {folder}: it has no log.txt at any depth.")
        runs |= {log.parent: _read_run(log.parent) for log in logs}

    summary: Summary = defaultdict(lambda: defaultdict(list))
    for run, scores in runs.items():
        if not scores:
            print(f"{run} has no result, and is left out.", file=sys.stderr)
        elif "test_new" in run.parts:
            bases = (Path(*(name if p == "test_new" else p for p in run.parts)) for name in ("test_base", "train_base"))
            if base := next(filter(None, map(runs.get, bases)), None):
                scores = scores | base_and_new(base["leaf accuracy"], scores["leaf accuracy"])
        for column, value in scores.items():
            summary[str(run.parent if run.name.startswith("seed") else run)][column].append(value)
    if not summary:
        raise ValueError("None of the runs has finished.")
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
    print(json.dumps(summary, indent=2) if arguments.json else summary_table(summary))

"""Everything that `protect evaluate` measures, in one pass over the images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from protect.datasets.base import INNER_LABEL, Datum
from protect.hierarchy.analysis import CURVE_THRESHOLDS, LogitTally, Mistakes
from protect.hierarchy.calibration import Calibration
from protect.hierarchy.cuts import evaluation_cuts
from protect.hierarchy.tree import Tree
from protect.prediction import WORKERS
from protect.results import scores_of
from protect.trainers.data import naming_all_unreadable
from protect.trainers.evaluation import Evaluator
from protect.trainers.method import Method
from protect.trainers.prompts import zero_shot_baseline

PROMISES = (0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Assessment:
    metrics: dict[str, Any]
    settings: Mapping[str, Any]
    paths: list[str]
    mistakes: Mistakes
    zero_shot_mistakes: Mistakes | None


def assess(
    method: Method, tree: Tree, calibration: Calibration | None, items: Sequence[Datum], settings: Mapping[str, Any]
) -> Assessment:
    scored = [item for item in items if item.label != INNER_LABEL]
    if not scored:
        raise ValueError("No image is labelled with a leaf of the tree, so there is nothing to measure.")
    paths, targets = [item.impath for item in scored], tree.leaves[[item.label for item in scored]]
    promised = {p: calibration.threshold(p) for p in PROMISES if calibration and calibration.can_promise(p)}
    tally = LogitTally(tree, calibration.temperature if calibration else 1.0, [*promised.values(), *CURVE_THRESHOLDS])
    zero_shot = zero_shot_baseline(method, settings.get("DATASET.NAME", ""))
    with naming_all_unreadable(scored, WORKERS):
        evaluation = Evaluator(tree, evaluation_cuts(tree), workers=WORKERS).evaluate(
            method, paths, targets, zero_shot, tally
        )

    mistakes, hedging = Mistakes(tree, evaluation.tuned), tally.hedging()
    by_name = tally.by_depth() if method.scores_any_name else [None] * tree.height
    metrics = evaluation.metrics() | mistakes.summary()
    metrics |= {
        "images_without_leaf": len(items) - len(scored),
        "by_depth": [
            {"depth": depth, "by_tree": pair[0], "by_name": pair[1]}
            for depth, pair in enumerate(zip(mistakes.by_depth(), by_name, strict=True), 1)
        ],
        "promises": [{"promised": 100 * promise} | point for promise, point in zip(promised, hedging, strict=False)],
        "hedging": hedging[len(promised) :],
        "by_node": [
            {"path": tree.path(node), "images": images, "accuracy": accuracy}
            for node, (images, accuracy) in enumerate(zip(*mistakes.by_node(), strict=True))
            if node and images
        ],
    }
    baseline = Mistakes(tree, evaluation.zero_shot) if evaluation.zero_shot else None
    if baseline:
        metrics["zero_shot"] |= baseline.summary()
    return Assessment(metrics, settings, paths, mistakes, baseline)


def headline(metrics: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """A table of the main figures, with zero-shot CLIP's beside them."""

    def figures(scores: Mapping[str, Any]) -> dict[str, str]:
        rows = scores_of(scores)
        if "by_tree" in scores:
            rows |= {
                f"hierarchical {name}": scores[f"hierarchical_{name.lower()}"] for name in ("precision", "recall", "F1")
            }
        shown = {name: f"{value:.1f}%" for name, value in rows.items()}
        if "by_tree" in scores and scores["mistake_severity"] is not None:
            shown["mistake severity"] = f"{scores['mistake_severity']:.2f}"
        return shown | {"images": f"{scores['images']:,}"}

    columns = {"zero-shot": figures(metrics["zero_shot"])} if "zero_shot" in metrics else {}
    columns["tuned" if columns else "model"] = own = figures(metrics)
    return ["", *columns], [[name, *(column.get(name, "") for column in columns.values())] for name in own]


def warnings_of(metrics: Mapping[str, Any]) -> list[str]:
    warnings = ["The tuned model's leaf accuracy is below zero-shot CLIP's."] if metrics.get("below_zero_shot") else []
    if count := metrics["images_without_leaf"]:
        warnings.append(f"{count:,} images are labelled only with an inner node, and are not in these figures.")
    return warnings

"""An evaluation's figures in words and tables."""

from collections.abc import Mapping
from typing import Any

from protect.hierarchy.analysis import wilson_interval
from protect.hierarchy.metrics import scores_of

MOST_NAMED = 5
USUAL_UNFAMILIAR = 5  # percent of a test's images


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
    if own := metrics.get("training_photos"):
        warnings.append(
            f"The model was trained on {own['images']:,} of the images, and gets {own['leaf_accuracy']:.1f}% of "
            "those right. They are not in these figures."
        )
    if missed := [row for row in metrics["promises"] if row["missed"]]:
        warnings.append(
            f"--accuracy {missed[-1]['promised'] / 100:g} reaches only {missed[-1]['accuracy']:.1f}%, so these images "
            "differ from those that the model was calibrated on. Run `protect calibrate` on photos like them."
        )
    return warnings


def summary_of(metrics: Mapping[str, Any]) -> list[str]:
    accuracy, images = metrics["leaf_accuracy"], metrics["images"]
    low, high = wilson_interval(round(accuracy * images / 100), images)
    untrained = f" Zero-shot gets {metrics['zero_shot']['leaf_accuracy']:.0f}%." if "zero_shot" in metrics else ""
    lines = [f"The best leaf is right for {accuracy:.0f}% of these images ({low:.0f} to {high:.0f}%).{untrained}"]
    if kept := [row for row in metrics["promises"] if not row["missed"] and row["promised"] > accuracy]:
        lines.append(
            f"With `--accuracy {kept[0]['promised'] / 100:g}`, {kept[0]['accuracy']:.0f}% of the answers are right, "
            f"and {kept[0]['leaf_share']:.0f}% are still leaves."
        )
    return lines


def weakest_first(metrics: Mapping[str, Any]) -> list[dict[str, Any]]:
    """By the best that each class may be, so that one unlucky image does not head the list. The untested are last."""
    return sorted(
        metrics["by_class"],
        key=lambda row: (row["accuracy_interval"][1], row["accuracy"]) if row["images"] else (101, 0),
    )


def advice_of(metrics: Mapping[str, Any]) -> list[str]:
    """What to do next."""
    classes, advice = weakest_first(metrics), []
    if weak := [row for row in classes if row["images"] and row["accuracy"] < min(metrics["leaf_accuracy"] + 1, 90)]:
        names = ", ".join(f"{row['path'][-1]} ({row['accuracy']:.0f}% right)" for row in weak[:MOST_NAMED])
        advice.append(f"These classes most need photos: {names}. `protect suggest` finds the useful ones.")
    worst = max(classes, key=lambda row: row["taken_for"]["images"] if row["taken_for"] else 0)
    if (rival := worst["taken_for"]) and rival["images"] >= max(3, worst["images"] / 4):
        advice.append(
            f"{worst['path'][-1]} is taken for {rival['path'][-1]} in {rival['images']:,} of its {worst['images']:,} "
            "images. Check both classes' labels with `protect inspect`, or merge them."
        )
    if metrics["unfamiliar"] > USUAL_UNFAMILIAR:
        advice.append(
            f"{metrics['unfamiliar']:.0f}% of these images are unfamiliar to the model. "
            "Add photos like them with `protect update`."
        )
    if untested := [row["path"][-1] for row in classes if not row["images"]]:
        names = ", ".join(untested[:MOST_NAMED]) + ", …" * (len(untested) > MOST_NAMED)
        advice.append(f"No image here tests {len(untested):,} of the classes: {names}.")
    return advice

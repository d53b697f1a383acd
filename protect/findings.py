"""An evaluation's figures in words and tables."""

from collections.abc import Mapping
from typing import Any

from protect.hierarchy.metrics import scores_of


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

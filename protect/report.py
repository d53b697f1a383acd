"""An assessment as one self-contained HTML page."""

import math
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from protect.assessment import Assessment
from protect.classifier.photos import Photos
from protect.encoders.entries import content_key
from protect.findings import advice_of, headline, summary_of, warnings_of, weakest_first
from protect.pages import thumbnail, write_page

CONFUSIONS, THUMBNAILS_EACH, CLASSES_SHOWN = 9, 4, 10


def _training_thumbnails(photos: Photos | None, leaf: int) -> Iterator[tuple[str, str]]:
    """A model keeps no pixels, so these are the photos that still lie, unchanged, where they did."""
    if photos:
        own = photos.where(photos.is_fitted_on & (photos.targets == leaf))
        for path, key in zip(own.paths, own.hashes, strict=True):
            if os.path.isfile(path) and os.access(path, os.R_OK) and content_key(Path(path).read_bytes()) == key:
                yield Path(path).name, thumbnail(path)


def _confusions(assessment: Assessment) -> list[dict[str, Any]]:
    tree = assessment.mistakes.tree
    return [
        {
            "actual": tree.path(actual),
            "answer": tree.path(answer),
            "count": len(images),
            "mistaken": [
                (Path(item.impath).name, thumbnail(item.picture))
                for item in map(assessment.items.__getitem__, images[:THUMBNAILS_EACH])
            ],
            "trained": [
                (tree.names[leaf], list(islice(_training_thumbnails(assessment.photos, leaf), THUMBNAILS_EACH)))
                for leaf in (actual, answer)
            ],
        }
        for actual, answer, images in assessment.mistakes.worst_confusions(CONFUSIONS)
    ]


def write_report(assessment: Assessment, path: Path) -> None:
    metrics, baseline = assessment.metrics, assessment.zero_shot_mistakes
    images, accuracies = assessment.mistakes.by_node()
    write_page(
        "report.html",
        path,
        metrics=metrics,
        settings=assessment.settings,
        summary=summary_of(metrics),
        warnings=warnings_of(metrics),
        advice=advice_of(metrics),
        classes=weakest_first(metrics),
        classes_shown=CLASSES_SHOWN,
        confusions=_confusions(assessment),
        headline=headline(metrics),
        tree=assessment.mistakes.tree,
        images=images,
        accuracies=accuracies,
        zero_shot_accuracies=baseline and baseline.by_node()[1],
        zero_shot_by_depth=baseline and baseline.by_depth(),
        lowest_accuracy=min(90, 10 * math.floor(min(point["accuracy"] for point in metrics["hedging"]) / 10)),
    )

"""`python -m benchmarks.living [inspect] [suggest] [update]`: the figures in docs/living.md. Reads DATA.

`inspect` is compared with cleanlab, which has to be installed for it.
"""

import random
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from io import StringIO
from pathlib import Path
from shutil import copyfile
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict

import protect
from benchmarks.photos import collection
from benchmarks.situations import Encoded
from protect.classifier.inspection import Inspector
from protect.classifier.names import NameReader
from protect.classifier.preset import Recipe
from protect.datasets.base import Datum
from protect.datasets.splits import pick_shots
from protect.fitting import DEFAULT_BACKBONE
from protect.hierarchy.analysis import hedged
from protect.model import Model
from protect.terminal import format_table

DATASETS = ("Grocery", "Flowers102", "Caltech101")
SWAPPED = 0.05
ROUNDS, LABELS_A_CLASS, RANDOM_LABELS_A_CLASS = 4, 4.8, 8
NEW_CLASSES, PROMISE = 3, 0.95
Figures = dict[str, float]


def inspect(data: Encoded, seed: int) -> Figures:
    """Average precision judges the rankings. cleanlab ranks from a logistic regression on the same features."""
    from cleanlab.rank import get_label_quality_scores

    classes, generator = len(data.tree.leaves), torch.Generator().manual_seed(seed)
    photos = data.encode(pick_shots(collection(data.name).pool, 16, random.Random(seed)))
    is_swapped = torch.randperm(len(photos), generator=generator) < round(SWAPPED * len(photos))
    labels = (
        data.labels(photos) + is_swapped * torch.randint(1, classes, [len(photos)], generator=generator)
    ) % classes
    photos = replace(photos, targets=data.tree.leaves[labels])

    inspector = Inspector(photos, data.tree, data.tower.layout, Recipe(NameReader(data.tower.backbones[0])).learner)
    named = {photo.image for photo in inspector.inspect().misfiled}
    is_named = torch.tensor([path in named for path in photos.paths])

    points = inspector.collection.points.float()
    left, values, _ = torch.linalg.svd(points, full_matrices=False)
    rotated, given = (left * values).numpy(), labels.numpy()  # the same regression, in fewer columns
    theirs = [
        get_label_quality_scores(
            given, cross_val_predict(LogisticRegression(C=C), rotated, given, method="predict_proba")
        )
        for C in (1, 10, 100)
    ]
    return {
        "swaps named": 100 * is_named[is_swapped].float().mean().item(),
        "false alarms": 100 * (~is_swapped)[is_named].float().mean().item(),
        "average precision": 100 * average_precision_score(is_swapped, -inspector.support.nan_to_num()),
        "cleanlab's, best C": 100 * max(average_precision_score(is_swapped, -scores) for scores in theirs),
    }


def _pairs(data: Encoded, items: Sequence[Datum]) -> list[tuple[str, tuple[str, ...]]]:
    return [(item.impath, tuple(data.tree.path(data.tree.leaf_nodes[item.label]))) for item in items]


def _fit(data: Encoded, items: Sequence[Datum]) -> Model:
    return protect.fit(_pairs(data, items), data.tree, backbone=data.backbone)


def _measure(data: Encoded, model: Model) -> tuple[float, float]:
    """The leaf accuracy, and that of the hedged answers."""
    assert model.calibration
    tree, test, calibration = model.tree, data.held_out, model.calibration
    own = {leaf: tree.ending_in(data.tree.path(leaf))[0] for leaf in data.tree.leaf_nodes}
    targets = torch.tensor([own[leaf] for leaf in test.targets.tolist()])
    logits, evidence, _ = model.classifier.score(test.features.float())
    thresholds = [calibration.threshold(PROMISE)]
    kept = hedged(tree, calibration.tempered(tree, logits), calibration.doubt(evidence), targets, thresholds)[0]
    return 100 * (tree.leaves[logits.argmax(-1)] == targets).float().mean().item(), 100 * kept.mean().item()


def suggest(data: Encoded, seed: int) -> Figures:
    """The first photo of each class counts among the labels."""
    pool, generator, classes = collection(data.name).pool, random.Random(seed), len(data.tree.leaves)
    first = pick_shots(pool, 1, generator)
    rest = {item.impath: item for item in pool if item not in first}
    model = start = _fit(data, first)
    for _ in range(ROUNDS):
        chosen = model.suggest(list(rest), int((LABELS_A_CLASS - 1) * classes / ROUNDS))
        model = model.update(_pairs(data, [rest[str(suggestion.image)] for suggestion in chosen]))

    def at_random(labels: float) -> Model:
        return start.update(_pairs(data, generator.sample(list(rest.values()), int((labels - 1) * classes))))

    assert model.outlook
    return {
        "1 a class": _measure(data, start)[0],
        f"random, {LABELS_A_CLASS}": _measure(data, at_random(LABELS_A_CLASS))[0],
        f"random, {RANDOM_LABELS_A_CLASS}": _measure(data, at_random(RANDOM_LABELS_A_CLASS))[0],
        f"suggested, {LABELS_A_CLASS}": _measure(data, model)[0],
        "as it expects": model.outlook.accuracy,
        f"at {PROMISE}": _measure(data, model)[1],
    }


def update(data: Encoded, seed: int) -> Figures:
    """Half of 16 shots, without three classes, are fitted from copies that are then deleted. The rest is added."""
    generator = random.Random(seed)
    shots = pick_shots(collection(data.name).pool, 16, generator)
    absent = generator.sample(range(len(data.tree.leaves)), NEW_CLASSES)
    early = [item for item in pick_shots(shots, 8, generator) if item.label not in absent]
    with TemporaryDirectory() as folder:
        copies = [
            (copyfile(path, Path(folder, f"{index}{Path(path).suffix}")), label)
            for index, (path, label) in enumerate(_pairs(data, early))
        ]
        protect.fit(copies, backbone=data.backbone).save(Path(folder, "model"))
        for path, _ in copies:
            path.unlink()
        model = protect.load(Path(folder, "model"))
    later, started = _pairs(data, [item for item in shots if item not in early]), time.process_time()
    updated = model.update(later)  # their features are in the cache, since the pool has been encoded
    seconds, (accuracy, kept) = time.process_time() - started, _measure(data, updated)
    return {
        "afresh": _measure(data, _fit(data, shots))[0],
        "updated": accuracy,
        f"at {PROMISE}": kept,
        "CPU seconds": seconds,
    }


def rows(measure: Callable[[Encoded, int], Figures], sets: Sequence[Encoded], seeds: int) -> Iterator[list[str]]:
    means = []
    for data in sets:
        with redirect_stderr(StringIO()):
            data.pool  # noqa: B018
            draws = [measure(data, seed) for seed in range(1, seeds + 1)]
        means.append([fmean(draw[key] for draw in draws) for key in draws[0]])
        if len(means) == 1:
            yield [measure.__name__, *draws[0]]
        yield [data.name, *(f"{value:.1f}" for value in means[-1])]
    yield ["mean", *(f"{value:.1f}" for value in np.mean(means, axis=0))]


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (inspect, suggest, update)}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(measures), metavar="|".join(measures))
    parser.add_argument("--datasets", nargs="+", default=DATASETS)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(measures):
        parser.error(f"there is no benchmark {unknown.pop()}")
    encoded = [Encoded(name, arguments.backbone, "test") for name in arguments.datasets]
    for name in arguments.names:
        header, *body = rows(measures[name], encoded, arguments.seeds)
        print(format_table(header, body), end="\n\n", flush=True)

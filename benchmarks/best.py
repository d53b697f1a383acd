"""The whole of `fit --preset best`, which takes as long as encoding the shots up to ten times."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import harmonic_mean

import torch

import protect
from benchmarks.fitted import Figures, Fitted, kept, percent
from benchmarks.situations import Encoded
from protect.classifier.photos import Photos
from protect.fitting import BEST_BACKBONES, DEFAULT_BACKBONE, PRESET_PRECISION
from protect.hierarchy.tree import Tree
from protect.model import Model


def _towers(data: Encoded) -> Encoded:
    """The default backbone stands for `best`'s own. Any other runs alone and in floating point, as in the papers."""
    is_default = data.backbone == DEFAULT_BACKBONE
    return replace(data, backbone=BEST_BACKBONES, precision=PRESET_PRECISION) if is_default else data


def _fit(data: Encoded, train: Photos, tree: Tree, seed: int) -> Model:
    towers = _towers(data)
    pairs = [(path, data.tree.full_name(node)) for path, node in zip(train.paths, train.targets.tolist(), strict=True)]
    settings = {"MODEL.PRECISION": towers.precision}
    return protect.fit(pairs, tree, preset="best", backbone=towers.backbone, seed=seed, settings=settings)


def _at_shots(data: Encoded, shots: int, seed: int) -> tuple[str, Figures]:
    train, test = data.draw(data.counts(str(shots), seed), seed)
    model, towers = _fit(data, train, data.tree, seed), _towers(data)
    assert model.calibration
    assert model.outlook
    features = torch.cat([batch.whole() for batch in model.classifier.batches(test.paths, 256)])
    scores = model.classifier.score(features)
    figures = {"fast": percent(Fitted(data, train, seed).is_right(test))}
    if towers != data:
        both_train, both_test = (towers.encode(data.items(photos)) for photos in (train, test))
        figures["both towers, frozen"] = percent(Fitted(towers, both_train, seed).is_right(both_test))
        assert model.photos
        first = sum(data.tower.layout[0])
        alone = Fitted(data, replace(model.photos, features=model.photos.features[:, :first].contiguous()), seed)
        figures["its first tower alone"] = percent(alone.is_right(replace(test, features=features[:, :first])))
    figures["best"] = percent(scores.logits.argmax(-1) == data.labels(test))
    figures |= {"adapted": 100 * model.classifier.changes_images, "expected": model.outlook.accuracy}
    return f"{shots} shots", figures | kept(data.tree, model.calibration, scores, test.targets)


def best(data: Encoded, seed: int) -> Iterator[tuple[str, Figures]]:
    yield _at_shots(data, 16, seed)


def best_few(data: Encoded, seed: int) -> Iterator[tuple[str, Figures]]:
    yield from (_at_shots(data, shots, seed) for shots in (1, 4))


def base_to_new(data: Encoded, seed: int) -> Iterator[tuple[str, Figures]]:
    """CoOp's protocol: fitted on the first half of the classes, which is all that it knows, and asked of each half."""
    leaves = data.tree.leaf_nodes
    base = math.ceil(len(leaves) / 2)
    train, test = data.draw([16] * base + [0] * (len(leaves) - base), seed)
    model, figures = _fit(data, train, data.tree.pruned_to(leaves[:base]), seed), {}
    is_base, names = data.labels(test) < base, [data.tree.names[leaf] for leaf in leaves]
    for half, photos, labels in (("base", test.where(is_base), None), ("new", test.where(~is_base), names[base:])):
        answers = model.predict(photos.paths, labels, cache=True)
        hits = [answer.label == names[label] for answer, label in zip(answers, data.labels(photos), strict=True)]
        figures[half] = percent(torch.tensor(hits))
    yield "", figures | {"harmonic mean": harmonic_mean(list(figures.values()))}

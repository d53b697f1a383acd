"""Choose the photos that are most worth labelling: each stands for many that the model is unsure of."""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from protect.classifier.base import Classifier
from protect.classifier.calibration import Calibration
from protect.classifier.kernel import ROWS, Standardizer, similarity
from protect.classifier.photos import Photos
from protect.classifier.prediction import Candidate, by_tree
from protect.hierarchy.decoding import Decoder

GUESSES = 3
CANDIDATES = 4096  # a sample, and the longest list, so that memory does not grow with the folder
UNFAMILIAR_SHARE = 0.2  # of the choice at most, while there are others: they may be new classes, or rubbish


@dataclass(frozen=True)
class Suggestion:
    image: str | None  # its file, if it came from one
    index: int  # among the images given
    guesses: list[Candidate]  # leaves, the likeliest first
    familiar: bool


class Unlabelled(NamedTuple):
    indices: Tensor
    names: list[str | None]
    features: Tensor


class _Pool(NamedTuple):
    indices: Tensor
    features: Tensor
    unsureness: Tensor  # falls with the lead of the best leaf over the next
    priority: Tensor  # the highest are a sample drawn by unsureness


def suggest(
    classifier: Classifier, calibration: Calibration, known: Photos | None, batches: Iterable[Unlabelled], count: int
) -> list[Suggestion]:
    """The most useful first. `known` are the model's own photos."""
    generator, name_at = torch.Generator().manual_seed(0), dict[int, str | None]()
    parts: list[_Pool] = []
    for indices, names, features in batches:
        first, second = classifier.score(features).logits.softmax(-1).topk(2).values.T
        unsureness = (1 - first + second + 1e-6).sqrt()
        priority = unsureness / torch.rand(len(features), generator=generator)
        parts.append(_Pool(indices, features.half(), unsureness, priority))
        name_at |= zip(indices.tolist(), names, strict=True)
        if sum(len(part.indices) for part in parts) > 2 * CANDIDATES:
            parts = [_sample(parts)]
    if not parts:
        return []

    pool, question = _sample(parts), by_tree(classifier, calibration, Decoder(classifier.tree))
    guesses, familiar = list[list[Candidate]](), list[bool]()
    for features in pool.features.split(256):
        rankings, flags = question.rank(features.float(), GUESSES)
        guesses += rankings
        familiar += flags

    labelled = known.features[known.is_fitted_on] if known else pool.features[:0]
    standardized = Standardizer.fit(labelled if len(labelled) > 1 else pool.features, classifier.layout)
    points = standardized(pool.features.float())
    nearest = torch.full([len(points)], -1.0)
    for rows in labelled.split(ROWS) if len(labelled) else ():
        nearest = nearest.maximum((points @ standardized(rows.float()).T).amax(-1))
    chosen = _covering(similarity(points @ points.T), similarity(nearest), pool.unsureness, familiar, count)
    places = pool.indices.tolist()
    return [Suggestion(name_at[places[row]], places[row], guesses[row], familiar[row]) for row in chosen]


def _sample(parts: list[_Pool]) -> _Pool:
    pool = _Pool(*map(torch.cat, zip(*parts, strict=True)))
    kept = pool.priority.argsort(descending=True, stable=True)[:CANDIDATES]
    return _Pool(*(column[kept] for column in pool))


def _covering(similarities: Tensor, covered: Tensor, weights: Tensor, familiar: list[bool], count: int) -> list[int]:
    """Each choice most raises the weighted similarity of all the photos with their nearest labelled one."""
    # A gain only ever falls, so one that still leads when it is measured again is the best.
    queue = [(False, -math.inf, row) for row in range(len(weights))]
    chosen, room = list[int](), UNFAMILIAR_SHARE * count
    while queue and len(chosen) < count:
        row = heapq.heappop(queue)[-1]
        gain = ((similarities[row] - covered).clamp(min=0) @ weights).item()
        entry = (room <= 0 and not familiar[row], -gain, row)
        if queue and entry > queue[0]:
            heapq.heappush(queue, entry)
        else:
            chosen.append(row)
            covered, room = covered.maximum(similarities[row]), room - (not familiar[row])
    return chosen

"""Answer for a stream of pictures, in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from protect.classifier.base import Classifier, Label
from protect.classifier.calibration import Calibration
from protect.encoders.image_files import UnreadableImageError, name_of
from protect.encoders.pipeline import Batch
from protect.hierarchy.decoding import Decoder
from protect.hierarchy.tree import ROOT

# Labels outside the tree compete with this one, which stands for all that was not asked about.
ANYTHING_ELSE = "thing"
ROOT_LABEL = "anything"


@dataclass(frozen=True)
class Candidate:
    label: str
    path: list[str]  # the names from the top of the tree down to the label
    probability: float


@dataclass(frozen=True)
class Prediction(Candidate):
    image: str | None  # its file, if it came from one
    scoring: str  # "tree", or "name" where a label is outside the tree
    top: list[Candidate]  # the answer first, then the rest by probability
    familiar: bool = True  # if not, it is probably none of these, and the label is only the nearest


@dataclass(frozen=True)
class Question:
    """A set of labels, and how a batch of features is ranked over them and found familiar or not."""

    scoring: str
    rank: Callable[[Tensor, int], tuple[list[list[Candidate]], list[bool]]]


def by_tree(classifier: Classifier, calibration: Calibration, decoder: Decoder) -> Question:
    tree = classifier.tree

    def candidate(node: int, probability: float) -> Candidate:
        return Candidate(ROOT_LABEL if node == ROOT else tree.names[node], tree.path(node), probability)

    def rank(features: Tensor, top: int) -> tuple[list[list[Candidate]], list[bool]]:
        logits, evidence, _ = classifier.score(features)
        rankings, familiar = decoder(calibration.tempered(tree, logits), calibration.doubt(evidence), top)
        return [[candidate(*entry) for entry in ranking] for ranking in rankings], familiar

    return Question("tree", rank)


def by_name(classifier: Classifier, labels: Sequence[Label], unlisted_weight: float) -> Question:
    paths = [[label] if isinstance(label, str) else classifier.tree.path(label) for label in labels]
    logits_of = classifier.by_name([*labels, ANYTHING_ELSE])
    log_weights = torch.tensor([1.0] * len(labels) + [unlisted_weight]).log()

    def rank(features: Tensor, top: int) -> tuple[list[list[Candidate]], list[bool]]:
        listed = (logits_of(features) + log_weights).softmax(-1)[:, :-1]
        probabilities, order = listed.sort(dim=-1, descending=True, stable=True)
        rows = zip(order[:, :top].tolist(), probabilities[:, :top].tolist(), strict=True)
        rankings = [[Candidate(paths[i][-1], paths[i], p) for i, p in zip(*row, strict=True)] for row in rows]
        return rankings, (listed.sum(-1) > 0.5).tolist()

    return Question("name", rank)


def answer(batches: Iterable[Batch], question: Question, top: int) -> Iterator[list[Prediction | UnreadableImageError]]:
    """Each batch's answers, with an error in the place of each image that cannot be read."""
    for entries, features in batches:
        answers = zip(*question.rank(features, top), strict=True) if len(features) else iter(())
        results: list[Prediction | UnreadableImageError] = []
        for entry in entries:
            if entry.error:
                results.append(entry.error)
            else:
                ranking, familiar = next(answers)
                name = name_of(entry.picture)
                results.append(
                    Prediction(**vars(ranking[0]), image=name, scoring=question.scoring, top=ranking, familiar=familiar)
                )
        yield results

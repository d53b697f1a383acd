"""Fit a head on photos' features, and cross-validate it on folds that keep linked photos together."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from protect.classifier.calibration import HeldOut
from protect.classifier.collection import Collection
from protect.classifier.distillation import distil_inner_rows
from protect.classifier.estimation import even_weights, sample_evenly, softmax_regression
from protect.classifier.familiarity import Scores
from protect.classifier.head import Head, Leaves, NameMap
from protect.classifier.kernel import Kernel, Standardizer
from protect.classifier.photos import Role
from protect.classifier.regression import Examples, Names, fit_leaves, weigh_prompts
from protect.hierarchy.tree import Tree

FOLDS = 8
NAME_FOLDS = 4  # in which whole classes are withheld, to learn what a name alone is worth
ENOUGH_HELD_OUT = 2000


class Learner:
    """`prompts` are the leaves' unit text features, [kind of prompt, leaf, dim]."""

    def __init__(
        self, collection: Collection, prompts: Tensor, logit_scale: float, by_frequency: bool = False, seed: int = 0
    ) -> None:
        self.collection, self.by_frequency, self.seed = collection, by_frequency, seed
        photos, fitted = collection.photos, collection.fitted
        burst_sizes = collection.bursts[fitted].bincount(minlength=len(photos))[collection.bursts]
        embeddings = photos.features[:, : prompts.shape[-1]]
        self.examples = Examples(collection.tree, collection.points, embeddings, photos.targets, 1 / burst_sizes)
        # A tower that was tuned on a photo matches it with its name better than it will match any other.
        is_honest = photos.is_fitted_on & ((photos.roles != Role.SEEN) | ~(photos.roles == Role.SHOT).any())
        self._prompted = weigh_prompts(prompts, logit_scale, embeddings, collection.labels.where(is_honest, -1))

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    @cached_property
    def names(self) -> Names:
        return self._prompted._replace(bonus=self._name_trials[0])

    @cached_property
    def _fitted(self) -> tuple[Leaves, NameMap]:
        return fit_leaves(self.examples, self.collection.fitted, self.names, self.by_frequency, self._generator())

    @property
    def leaves(self) -> Leaves:
        return self._fitted[0]

    def head(self) -> Head:
        leaves, name_map = self._fitted
        inner_rows = distil_inner_rows(self.collection.tree, leaves, self._generator())
        return Head(self.collection.standardizer, leaves, inner_rows, name_map)

    @cached_property
    def _compact(self) -> Examples:
        """The same geometry in as many channels as there are photos, which makes each fold cheaper."""
        points = self.examples.points
        if len(points) >= points.shape[1]:
            return self.examples
        gram = (points.float() @ points.float().T).double() + 1e-4 * torch.eye(len(points))
        return replace(self.examples, points=torch.linalg.cholesky(gram).float())

    def _try_without(self, withheld: Tensor, names: Names, most: int) -> Iterator[tuple[Scores, Tensor, Tensor]]:
        """The scores of the withheld shots, their indices, and which leaves then had no photos."""
        collection, examples, generator = self.collection, self._compact, self._generator()
        (chosen,) = (withheld & collection.shots).nonzero(as_tuple=True)
        used = collection.fitted[~withheld[collection.fitted]]
        if len(chosen) and len(used):
            chosen = chosen[sample_evenly(collection.labels[chosen], most, generator)]
            leaves, _ = fit_leaves(examples, used, names, self.by_frequency, generator)
            yield self._score(leaves, examples, chosen), chosen, leaves.photos == 0

    def _score(self, leaves: Leaves, examples: Examples, chosen: Tensor) -> Scores:
        points, embeddings = examples.points[chosen].float(), examples.embeddings[chosen].float()
        return leaves.score(points, embeddings, self.collection.labels[chosen])

    @cached_property
    def _name_trials(self) -> tuple[float, list[tuple[Scores, Tensor]]]:
        """The bonus under which classes are best found by name alone, and the scores of photos of such classes.

        Nothing is tried where every leaf has photos.
        """
        collection, generator = self.collection, self._generator()
        classes = collection.labels[collection.shots].unique()
        if len(classes) < 2 or not self._photoless:
            return 0.0, []
        folds, trials = collection.folds(FOLDS, generator), []
        parts = classes[torch.randperm(len(classes), generator=generator)].tensor_split(min(FOLDS, len(classes)))
        for fold, part in enumerate(parts[:NAME_FOLDS]):
            withheld = (folds == fold) | torch.isin(collection.labels, part)
            for scores, chosen, is_bare in self._try_without(withheld, self._prompted, ENOUGH_HELD_OUT // NAME_FOLDS):
                trials.append((scores, chosen, is_bare.expand_as(scores.logits)))
        if not trials:
            return 0.0, []
        labels = [collection.labels[chosen] for _, chosen, _ in trials]
        logits, is_bare = torch.cat([trial[0].logits for trial in trials]), torch.cat([trial[2] for trial in trials])
        weights = torch.cat(list(map(even_weights, labels)))
        terms = is_bare[..., None].float()
        bonus = softmax_regression(terms, torch.cat(labels), weights, torch.zeros(1), 10.0, logits).item()
        by_name = []
        for (scores, chosen, is_bare), own in zip(trials, labels, strict=True):
            alone = is_bare[0, own]
            by_name.append((scores._replace(logits=scores.logits + bonus * is_bare).rows(alone), chosen[alone]))
        return bonus, by_name

    @cached_property
    def _photoless(self) -> int:
        """How many leaves have no photos, of their own or of a node above them."""
        tree, targets = self.collection.tree, self.examples.targets[self.collection.fitted]
        return int((tree.sum_along_paths(targets.bincount(minlength=len(tree)))[tree.leaves] == 0).sum())

    def cross_validate(self, enough: int = ENOUGH_HELD_OUT) -> HeldOut | None:
        """Scores for about `enough` photos, weighted so that they stand for every leaf."""
        collection = self.collection
        folds, parts = collection.folds(FOLDS, self._generator()), []
        if len(spare := collection.spare.nonzero()[:, 0]):
            parts.append((self._score(self.leaves, self.examples, spare), spare, self.leaves.photos == 0))
        for fold in range(FOLDS):
            if sum(len(chosen) for _, chosen, _ in parts) < enough:
                parts += self._try_without(folds == fold, self.names, enough)
        if not parts:
            return None
        alone = torch.cat([is_bare[collection.labels[chosen]] for _, chosen, is_bare in parts])
        scores, chosen = Scores.joined([part[0] for part in parts]), torch.cat([part[1] for part in parts])
        if len(spare):  # a class's spare photos show it as it is, and its only shot as if it had none
            is_kept = ~alone | ~torch.isin(collection.labels[chosen], collection.labels[spare])
            is_kept[: len(spare)] = True
            scores, chosen, alone = scores.rows(is_kept), chosen[is_kept], alone[is_kept]
        held_out = collection.held_out(scores, chosen, alone, self.by_frequency)
        return held_out if self.by_frequency else self._with_photoless(held_out)

    def _with_photoless(self, held_out: HeldOut) -> HeldOut:
        """Leaves without photos are stood for by classes whose photos were withheld."""
        if not (trials := self._name_trials[1]):
            return held_out
        scores, chosen = Scores.joined([trial[0] for trial in trials]), torch.cat([trial[1] for trial in trials])
        extra = self.collection.held_out(scores, chosen, torch.ones(len(chosen), dtype=torch.bool), False)
        share = self._photoless / (len(self.collection.tree.leaves) - self._photoless)
        extra = extra._replace(weights=extra.weights * share * len(held_out.labels) / len(chosen))
        columns = zip(held_out[1:], extra[1:], strict=True)
        return HeldOut(Scores.joined([held_out.scores, extra.scores]), *map(torch.cat, columns))


def zero_shot_head(tree: Tree, text: Tensor, logit_scale: float, size: int) -> Head:
    """A head without photos, over `size` features. `text` has a unit feature for every node."""
    dim, count = text.shape[1], len(tree.leaves)
    name_map = NameMap(torch.tensor(logit_scale), torch.zeros(dim), torch.zeros(dim + 2))
    kernel, rows = Kernel(torch.zeros(size, 0), torch.zeros(0), torch.zeros(0, size)), name_map(text)
    no_photos = torch.zeros(count), torch.zeros(count), torch.zeros(0, dim)
    leaves = Leaves(kernel, rows[tree.leaves], logit_scale * text[tree.leaves], *no_photos)
    return Head(Standardizer(torch.zeros(size), torch.ones(size)), leaves, rows[~tree.is_leaf], name_map)

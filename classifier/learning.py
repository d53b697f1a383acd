"""Fit a head on photos' features, and cross-validate it on folds that keep linked photos together."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from protect.classifier.blending import Trial, fit_blend
from protect.classifier.calibration import HeldOut
from protect.classifier.collection import Collection
from protect.classifier.distillation import distil_inner_rows
from protect.classifier.estimation import sample_evenly
from protect.classifier.familiarity import Scores
from protect.classifier.guessing import Unlabelled, guess
from protect.classifier.head import Head, Leaves
from protect.classifier.photos import Role
from protect.classifier.regression import Blend, Examples, Regression, weigh_prompts

FOLDS = 8
NAME_FOLDS = 4  # in which whole classes are withheld, to learn what a name alone is worth
ENOUGH_HELD_OUT = 2000
LEAST_TRUST = 0.5  # in logits that rest on guesses


class Learner:
    """`prompts` are the leaves' unit text features, [kind of prompt, leaf, dim]. `unlabelled` are photos' features."""

    def __init__(
        self,
        collection: Collection,
        prompts: Tensor,
        logit_scale: float,
        by_frequency: bool = False,
        seed: int = 0,
        unlabelled: Tensor | None = None,
    ) -> None:
        self.collection, self.by_frequency, self.seed = collection, by_frequency, seed
        photos, fitted = collection.photos, collection.fitted
        burst_sizes = collection.bursts[fitted].bincount(minlength=len(photos))[collection.bursts]
        embeddings = photos.features[:, : prompts.shape[-1]]
        self.examples = Examples(collection.tree, collection.points, embeddings, photos.targets, 1 / burst_sizes)
        # A tower that was tuned on a photo matches it with its name better than it will match any other.
        is_honest = photos.is_fitted_on & ((photos.roles != Role.SEEN) | ~(photos.roles == Role.SHOT).any())
        self.names = weigh_prompts(prompts, logit_scale, embeddings, collection.labels.where(is_honest, -1))
        self._fold_trials: dict[tuple[int, int], list[Trial]] = {}
        self._unlabelled: Unlabelled | None = None
        if unlabelled is not None:
            labelled_alone = self._fit(self.examples, fitted, self._generator()).leaves(Blend())
            self.examples, self._unlabelled = Unlabelled.after(self.examples, collection, unlabelled, labelled_alone)

    @cached_property
    def leaves(self) -> Leaves:
        return self._regression.leaves(self.blend)

    def head(self) -> Head:
        inner_rows = distil_inner_rows(self.collection.tree, self.leaves, self._generator())
        return Head(self.collection.standardizer, self.leaves, inner_rows, self._regression.name_map(self.blend))

    @cached_property
    def blend(self) -> Blend:
        """What this collection's photos and names are worth."""
        trials = self._trials(ENOUGH_HELD_OUT)
        # The only scene of a class, held out, stands for a leaf that the model will not have.
        natural, alone = [trial.rows(~trial.alone) for trial in trials], [trial.alone for trial in trials]
        blend = fit_blend([*natural, *self._name_trials], self._score, self._regression)
        if not self._unlabelled or (alone and torch.cat(alone).float().mean() <= 0.5):
            return blend
        # Guesses confirm themselves, and here no held-out photo can show by how much. The names show how good they are.
        (known,) = (self.collection.labels >= 0).nonzero(as_tuple=True)
        by_name = (self.examples.embeddings[known].float() @ self.names.text.T).argmax(-1)
        trust = max(int((by_name == self.collection.labels[known]).sum()) / max(len(known), 1), LEAST_TRUST)
        return blend._replace(photos=trust * (1 + blend.photos) - 1, names=trust * (1 + blend.names) - 1)

    def cross_validate(self, enough: int = ENOUGH_HELD_OUT) -> HeldOut | None:
        """Scores for about `enough` photos, weighted so that they stand for every leaf."""
        collection, trials = self.collection, self._trials(enough)
        # A class's spare photos show it as it is, and its only shot as if it had none.
        spare_classes = collection.labels[collection.spare]
        shown = [
            ~(trial.alone & torch.isin(trial.labels, spare_classes)) | collection.spare[trial.chosen]
            for trial in trials
        ]
        held_out = self._held_out(trials, shown)
        if held_out:
            # A class's only scene, held out, would stand out as the class without photos. The names alone are fair.
            alone, logits = held_out.alone, held_out.scores.logits
            logits[alone] = self.examples.embeddings[held_out.photos[alone]].float() @ self.names.text.T
        by_name = self._held_out(self._name_trials, [trial.alone for trial in self._name_trials])
        if self.by_frequency or not held_out or not by_name:
            return held_out
        # Leaves without photos are stood for by classes whose photos were withheld.
        share = self._photoless / (len(collection.tree.leaves) - self._photoless)
        by_name = by_name._replace(weights=by_name.weights * share * held_out.weights.sum() / by_name.weights.sum())
        columns = zip(held_out[1:], by_name[1:], strict=True)
        return HeldOut(Scores.joined([held_out.scores, by_name.scores]), *map(torch.cat, columns))

    def _held_out(self, trials: list[Trial], masks: list[Tensor]) -> HeldOut | None:
        if not any(mask.any() for mask in masks):
            return None
        scores, kept = Scores.joined([self._score(trial, self.blend) for trial in trials]), torch.cat(masks)
        chosen, alone = torch.cat([trial.chosen for trial in trials]), torch.cat([trial.alone for trial in trials])
        return self.collection.held_out(scores.rows(kept), chosen[kept], alone[kept], self.by_frequency)

    def _score(self, trial: Trial, blend: Blend) -> Scores:
        leaves = trial.regression.leaves(blend, self._regression.photos)
        return leaves.score_similar(trial.similarities, self.examples.embeddings[trial.chosen].float(), trial.labels)

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed)

    @cached_property
    def _regression(self) -> Regression:
        return self._fit(self.examples, self.collection.fitted, self._generator())

    def _fit(
        self, examples: Examples, used: Tensor, generator: torch.Generator, withheld: Tensor | None = None
    ) -> Regression:
        """Each fold makes its own guesses, which would otherwise carry the labels that it withholds."""
        regression = Regression.fit(examples, used, self.names, self.by_frequency, generator)
        if not self._unlabelled or not len(unlabelled := self._unlabelled.apart_from(withheld)):
            return regression
        examples, trusted = guess(examples, used, unlabelled, regression.leaves(Blend()))
        refitted = Regression.fit(examples, torch.cat([used, trusted]), self.names, self.by_frequency, generator)
        return replace(refitted, has_labels=regression.has_labels)

    @cached_property
    def _compact(self) -> Examples:
        """The same geometry in as many channels as there are photos, which makes each fold cheaper."""
        points = self.examples.points
        if len(points) >= points.shape[1]:
            return self.examples
        gram = points.double() @ points.double().T + 1e-6 * torch.eye(len(points))
        return replace(self.examples, points=torch.linalg.cholesky(gram).float())

    @cached_property
    def _folds(self) -> Tensor:
        return self.collection.folds(FOLDS, self._generator())

    def _trial(self, regression: Regression, examples: Examples, chosen: Tensor) -> Trial:
        labels, similarities = self.collection.labels[chosen], regression.kernel(examples.points[chosen].float())
        return Trial(regression, chosen, labels, similarities, ~regression.has_labels[labels])

    def _try_without(self, withheld: Tensor, most: int) -> list[Trial]:
        """One trial, unless that leaves nothing to score or nothing to fit on."""
        collection, generator = self.collection, self._generator()
        (chosen,) = (withheld & collection.shots).nonzero(as_tuple=True)
        used = collection.fitted[~withheld[collection.fitted]]
        if not len(chosen) or not len(used):
            return []
        chosen = chosen[sample_evenly(collection.labels[chosen], most, generator)]
        return [self._trial(self._fit(self._compact, used, generator, withheld), self._compact, chosen)]

    @cached_property
    def _spare_trials(self) -> list[Trial]:
        collection = self.collection
        if not collection.spare.any():
            return []
        regression = self._regression
        if self._unlabelled:
            regression = self._fit(self.examples, collection.fitted, self._generator(), collection.spare)
        return [self._trial(regression, self.examples, collection.spare.nonzero()[:, 0])]

    def _trials(self, enough: int) -> list[Trial]:
        """Of the spare photos, and then of one fold after another until there are enough."""
        trials = list(self._spare_trials)
        for fold in range(FOLDS):
            if sum(len(trial.chosen) for trial in trials) >= enough:
                break
            key = fold, min(enough, int((self._folds == fold).sum()))
            if key not in self._fold_trials:
                self._fold_trials[key] = self._try_without(self._folds == fold, enough)
            trials += self._fold_trials[key]
        return trials

    @cached_property
    def _name_trials(self) -> list[Trial]:
        """Folds that also withhold whole classes, to show what a name alone is worth where a leaf has nothing else."""
        labels = self.collection.labels
        classes = labels[self.collection.shots].unique()
        if len(classes) < 2 or not self._photoless:
            return []
        shuffled = classes[torch.randperm(len(classes), generator=self._generator())]
        parts = shuffled.tensor_split(min(FOLDS, len(classes)))[:NAME_FOLDS]
        masks = ((self._folds == fold) | torch.isin(labels, part) for fold, part in enumerate(parts))
        return [trial for mask in masks for trial in self._try_without(mask, ENOUGH_HELD_OUT // NAME_FOLDS)]

    @cached_property
    def _photoless(self) -> int:
        """How many leaves have no photos, of their own or of a node above them."""
        tree, targets = self.collection.tree, self.examples.targets[self.collection.fitted]
        return int((tree.sum_along_paths(targets.bincount(minlength=len(tree)))[tree.leaves] == 0).sum())

"""Photos with their links, and those among them that can show how a model does on new ones."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from protect.classifier.calibration import HeldOut
from protect.classifier.estimation import even_weights, rank_in_class
from protect.classifier.familiarity import Scores
from protect.classifier.kernel import ROWS, Layout, Standardizer
from protect.classifier.linking import Links, link
from protect.classifier.photos import Photos, Role
from protect.classifier.regression import labels_of
from protect.hierarchy.tree import Tree

MOST_SET_ASIDE = 1000
FEWEST_CLASSES_TO_TAKE = 10  # where each is one scene, some of this many may be set aside whole


class Collection:
    def __init__(self, photos: Photos, tree: Tree, layout: Layout, links: Links | None = None) -> None:
        """`links` are found from the features unless given."""
        self.photos, self.tree, self.labels = photos, tree, labels_of(tree, photos.targets)
        (self.fitted,) = photos.is_fitted_on.nonzero(as_tuple=True)
        basis = photos.where(photos.is_fitted_on) if len(self.fitted) else photos
        self.standardizer = Standardizer.fit(basis.features, layout)
        self.points = torch.empty_like(photos.features)
        for rows, points in zip(photos.features.split(ROWS), self.points.split(ROWS), strict=True):
            points.copy_(self.standardizer(rows))
        self.bursts, self.scenes = self.links = links or link(
            self.points, photos.targets, photos.groups, photos.roles == Role.CHECK
        )

    def _linked_to(self, mask: Tensor) -> Tensor:
        return torch.isin(self.scenes, self.scenes[mask])

    @cached_property
    def spare(self) -> Tensor:
        """Which photos can be scored by the model itself."""
        return (self.labels >= 0) & ~self._linked_to(self.photos.is_fitted_on)

    @cached_property
    def shots(self) -> Tensor:
        """Which photos can be scored by a model that is fitted without their scene."""
        roles = self.photos.roles
        return (self.labels >= 0) & (roles == Role.SHOT) & ~self._linked_to(roles == Role.SEEN)

    def folds(self, count: int, generator: torch.Generator) -> Tensor:
        """Each photo's. Scenes are dealt out class by class, so that every fold keeps most of each."""
        scenes, scene_of = self.scenes.unique(return_inverse=True)
        shuffled = torch.randperm(len(scenes), generator=generator)
        by_class = shuffled[self.photos.targets[scenes[shuffled]].argsort(stable=True)]
        return (by_class.argsort() % count)[scene_of]

    def held_out(self, scores: Scores, chosen: Tensor, alone: Tensor, by_frequency: bool) -> HeldOut:
        labels, weights = self.labels[chosen], torch.ones(len(chosen))
        if not (by_frequency or (self.photos.roles[chosen] == Role.CHECK).all()):
            # Holding out a large scene leaves its class far poorer than it is, so its photos count for less.
            weights = even_weights(labels, self.scenes.bincount()[self.scenes[chosen]].rsqrt())
        return HeldOut(scores, labels, weights, self.scenes[chosen], chosen, alone)

    def scored_by(self, score: Callable[[Tensor, Tensor], Scores]) -> HeldOut | None:
        """The spare photos' scores, from their features and labels."""
        (spare,) = self.spare.nonzero(as_tuple=True)
        if not len(spare):
            return None
        parts = [score(self.photos.features[chunk].float(), self.labels[chunk]) for chunk in spare.split(256)]
        alone = ~torch.isin(self.labels[spare], self.labels[self.fitted]) & bool(len(self.fitted))
        return self.held_out(Scores.joined(parts), spare, alone, False)

    def set_aside(self, generator: torch.Generator, may_take_classes: bool) -> Tensor:
        """Which shots a training must leave out, so that with the spare photos enough are left to calibrate on."""
        shots = int(self.shots.sum())
        missing = min(max(shots // 5, min(shots // 3, 100)), MOST_SET_ASIDE) - int(self.spare.sum())
        scenes = self.scenes[self.shots].unique()
        scenes = scenes[torch.randperm(len(scenes), generator=generator)]
        turns = rank_in_class(self.labels[scenes])
        if turns.any() or not may_take_classes or len(scenes) < FEWEST_CLASSES_TO_TAKE:
            scenes = scenes[turns.argsort(stable=True)][int((turns == 0).sum()) :]  # each class keeps its first
        sizes = self.scenes[self.shots].bincount()[scenes] if len(scenes) else scenes
        return torch.isin(self.scenes, scenes[sizes.cumsum(0) - sizes < missing]) & self.shots

"""The presets' classifier, and the zero-shot one: a tower and a head."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from protect.classifier.base import Classifier, Label
from protect.classifier.calibration import HeldOut
from protect.classifier.collection import Collection
from protect.classifier.familiarity import Scores
from protect.classifier.head import Head, zero_shot_head
from protect.classifier.learning import Learner
from protect.classifier.migration import head_from_format_1
from protect.classifier.names import NameReader
from protect.classifier.photos import Photos
from protect.classifier.saved_model import Options, SavedModel, assign_tensors
from protect.classifier.tower import Tower
from protect.encoders.backbone import Backbone
from protect.encoders.block import Adapter
from protect.encoders.image_files import Picture
from protect.encoders.pipeline import Batch
from protect.hierarchy.tree import Tree, name_key

HEAD_TRAINERS = FROZEN, ADAPTED = ("KernelHead", "LoRAHead")
HEAD, ADAPTERS = "method.head.", "method.adapters."  # what the saved tensors' names begin with


@dataclass(frozen=True)
class Recipe:
    """How a head is fitted, beyond its photos and its tree."""

    reader: NameReader
    by_frequency: bool = False
    seed: int = 0
    unlabelled: Tensor | None = None  # the features of photos without labels

    @classmethod
    def of(cls, backbone: Backbone, options: Options, unlabelled: Tensor | None) -> "Recipe":
        return cls(NameReader(backbone, options.templates), options.by_frequency, options.seed, unlabelled)

    def learner(self, collection: Collection) -> Learner:
        prompts, logit_scale = self.reader.prompts(collection.tree), self.reader.backbone.logit_scale
        return Learner(collection, prompts, logit_scale, self.by_frequency, self.seed, self.unlabelled)


class HeadClassifier(Classifier):
    def __init__(self, tower: Tower, tree: Tree, head: Head, recipe: Recipe) -> None:
        self.tower, self.tree, self.head, self.recipe = tower, tree, head, recipe
        self.backbones, self.layout, self.changes_images = tower.backbones, tower.layout, bool(tower.adapters)
        self.is_zero_shot = not len(head.leaves.kernel.landmarks)

    @classmethod
    def fit(
        cls, tower: Tower, collection: Collection, recipe: Recipe, calibrate: bool = True
    ) -> "tuple[HeadClassifier, HeldOut | None]":
        learner = recipe.learner(collection)
        return cls(tower, collection.tree, learner.head(), recipe), learner.cross_validate() if calibrate else None

    @classmethod
    def zero_shot(cls, tower: Tower, tree: Tree, recipe: Recipe) -> "HeadClassifier":
        text = F.pad(recipe.reader(tree.texts[1:]), (0, 0, 1, 0))
        text[tree.leaves] = F.normalize(recipe.reader.prompts(tree).sum(0), dim=-1)
        head = zero_shot_head(tree, text, tower.backbones[0].logit_scale, sum(map(sum, tower.layout)))
        return cls(tower, tree, head, recipe)

    @classmethod
    def restore(cls, saved: SavedModel, backbones: Sequence[Backbone]) -> "HeadClassifier":
        def under(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): x for key, x in saved.tensors.items() if key.startswith(prefix)}

        first, adapters = backbones[0], list[Adapter]()
        if learned := under(ADAPTERS):
            rank = learned["0.down"].shape[1]
            adapters.extend(Adapter(torch.empty(2, rank, first.vit.width), first.vit.heads) for _ in first.vit.blocks)
            assign_tensors(nn.ModuleList(adapters).to(first.device), learned, "The model")
        try:
            head = Head.from_tensors(under(HEAD)) if under(HEAD) else head_from_format_1(saved, first.logit_scale)
        except KeyError as error:
            raise ValueError(f"The model lacks the tensor {error}.") from error
        tower = Tower(backbones, adapters, len(head.standardizer.mean) > sum(part.dim for part in backbones))
        return cls(tower, saved.tree, head, Recipe.of(first, saved.options, saved.unlabelled))

    def tensors(self) -> dict[str, Tensor]:
        learned = nn.ModuleList(self.tower.adapters).state_dict(prefix=ADAPTERS)
        return learned | {HEAD + key: tensor for key, tensor in self.head.tensors().items()}

    def batches(self, pictures: Iterable[Picture], size: int, cached: bool = True) -> Iterator[Batch]:
        return self.tower.batches(pictures, size, cached)

    def score(self, features: Tensor, without: Tensor | None = None) -> Scores:
        return self.head.score(features, without)

    @cached_property
    def _node_of_text(self) -> dict[str, int]:
        """Where a text repeats, the first leaf that has it keeps it."""
        nodes = [*range(1, len(self.tree)), *reversed(self.tree.leaf_nodes)]
        return {name_key(self.tree.texts[node]): node for node in nodes}

    def rows(self, labels: Sequence[Label]) -> Tensor:
        """A text that a node has stands for that node."""
        known = [label if isinstance(label, int) else self._node_of_text.get(name_key(label), -1) for label in labels]
        rows = self.head.node_rows(self.tree.leaves)[known]
        if new := [index for index, node in enumerate(known) if node < 0]:
            rows[new] = self.head.name_map(self.recipe.reader([str(labels[index]) for index in new]))
        return rows

    def by_name(self, labels: Sequence[Label]) -> Callable[[Tensor], Tensor]:
        names = [label for label in labels if isinstance(label, str) and name_key(label) not in self._node_of_text]
        if len(names) == len(labels):  # the photos say nothing of these
            text = self.backbones[0].logit_scale * self.recipe.reader(names)
            return lambda features: features[:, : self.head.dim] @ text.T
        rows = self.rows(labels)
        return lambda features: (rows @ self.head.vectors(features).T).T

    def refitted(
        self, tree: Tree, origins: Mapping[int, int], photos: Photos | None
    ) -> tuple[Classifier, HeldOut | None]:
        if photos and photos.is_fitted_on.any():
            return self.fit(self.tower, Collection(photos, tree, self.layout), self.recipe)
        other = self.zero_shot(self.tower, tree, self.recipe) if self.is_zero_shot else self._moved(tree, origins)
        return other, Collection(photos, tree, self.layout).scored_by(other.score) if photos else None

    def _moved(self, tree: Tree, origins: Mapping[int, int]) -> "HeadClassifier":
        """For a head that has no photos to be fitted on again: each node keeps its row."""
        rows = self.rows([0, *(origins.get(node, tree.texts[node]) for node in range(1, len(tree)))])
        old, dim = self.head.leaves, self.head.dim
        sources = torch.tensor([origins.get(leaf, 0) for leaf in tree.leaf_nodes])
        was_leaf, labels = self.tree.is_leaf[sources], self.tree.labels_of(sources)
        leaves = replace(
            old,
            rows=rows[tree.leaves],
            text=old.text[labels].where(was_leaf[:, None], rows[tree.leaves, -dim - 2 : -2]),
            photos=old.photos[labels] * was_leaf,
        )
        head = replace(self.head, leaves=leaves, inner_rows=rows[~tree.is_leaf])
        return HeadClassifier(self.tower, tree, head, self.recipe)

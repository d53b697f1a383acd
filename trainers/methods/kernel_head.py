"""The `fast` preset's head as a trainer, so that it can run on the benchmarks beside the papers' methods."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from protect.classifier.collection import Collection
from protect.classifier.names import NameReader
from protect.classifier.photos import Photos
from protect.classifier.preset import HeadClassifier, Recipe
from protect.classifier.saved_model import SavedModel
from protect.classifier.tower import WITH_BLOCKS, Tower
from protect.encoders.backbone import Backbone
from protect.hierarchy.tree import Tree
from protect.trainers.method import Method, Shots
from protect.trainers.native import register_method


@register_method
class KernelHead(Method):
    feature_kind = WITH_BLOCKS

    def __init__(self, backbone: Backbone, classnames: Sequence[str]) -> None:
        super().__init__(backbone, classnames)
        self.tower, self.reader = Tower([backbone]), NameReader(backbone)
        self.fitted: HeadClassifier | None = None
        self.head = nn.Module()  # its tensors, for saving

    def _keep(self, fitted: HeadClassifier) -> None:
        self.fitted, self.tower = fitted, replace(self.tower, with_blocks=fitted.tower.with_blocks)
        for name, tensor in fitted.head.tensors().items():
            self.head.register_buffer(name, tensor)

    def adopt(self, saved: SavedModel) -> SavedModel:
        self._keep(fitted := HeadClassifier.restore(saved, [self.backbone]))
        return replace(saved, tensors=fitted.tensors())

    def frozen_features(self, images: Tensor) -> Tensor:
        return Tower([self.backbone]).encode(0, images)

    def encode_images(self, inputs: Tensor) -> Tensor:
        if not self.fitted:
            return inputs[:, : self.backbone.dim]
        return self.fitted.head.vectors(inputs[:, : sum(self.tower.layout[0])].cpu()).to(inputs.device)

    def encode_names(self, names: Sequence[str]) -> Tensor:
        rows = self.fitted.rows(names) if self.fitted else self.backbone.logit_scale * self.reader(names)
        return rows.to(self.backbone.device)

    def logits(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        # With thousands of names, a CPU is faster by half this way round.
        return (text_features @ image_features.T).T

    def shot_features(self, shots: Shots) -> Tensor:
        return shots.frozen_features()

    def after_training(self, shots: Shots) -> None:
        if not (count := len(shots.labels)):
            raise ValueError(f"{type(self).__name__} needs training images.")
        features, none = self.shot_features(shots).cpu().half(), torch.zeros(count, dtype=torch.long)
        photos = Photos(features, shots.targets.cpu(), none[:, None], none, none, [""] * count)
        tree, recipe = Tree(**shots.tree.to_dict()), Recipe(self.reader)
        head = recipe.learner(Collection(photos, tree, self.tower.layout)).head()
        self._keep(HeadClassifier(self.tower, tree, head, recipe))

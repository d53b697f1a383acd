"""The `fast` preset: zero-shot CLIP with a kernel head, fitted in closed form to every node of the tree.

A logit is the product of one vector from the image and one from the name, so the tree is not needed to score.
"""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor

from protect.encoders.backbone import Backbone
from protect.encoders.image import VisionTransformer
from protect.trainers import kernel
from protect.trainers.method import Method, Shots
from protect.trainers.methods.zeroshot import ENSEMBLE
from protect.trainers.native import register_method
from protect.trainers.prompts import DEFAULT_TEMPLATE, FrozenText

FOLDS = 8
ENOUGH_HELD_OUT = 2000


def name_hash(name: str) -> int:
    """The same for spellings that the text tower cannot tell apart. Saved models depend on it."""
    spoken = " ".join(name.replace("_", " ").lower().split())
    return int.from_bytes(hashlib.sha256(spoken.encode(errors="replace")).digest()[:7])


@register_method
class KernelHead(Method):
    feature_kind = "embedding-and-blocks"
    name_hashes: Tensor
    name_vectors: Tensor
    text_centre: Tensor
    unseen_bonus: Tensor

    def __init__(self, backbone: Backbone, classnames: Sequence[str]) -> None:
        super().__init__(backbone, classnames)
        self.text = FrozenText(backbone, [*ENSEMBLE, DEFAULT_TEMPLATE])
        self.kernel = kernel.Kernel(backbone.dim)
        for name in ("name_hashes", "name_vectors", "text_centre", "unseen_bonus"):
            self.register_buffer(name, torch.empty(0))
        self.pooled_blocks: Sequence[int] = ()
        if isinstance(backbone.image, VisionTransformer):
            depth = len(backbone.image.blocks)
            self.pooled_blocks = range(depth - 2, -1, -max(depth // 6, 1))[:4]  # 10, 8, 6 and 4 of 12
        self.part_sizes = [backbone.dim, *(backbone.vit.width for _ in self.pooled_blocks)]

    @property
    def is_fitted(self) -> bool:
        return bool(self.name_hashes.numel())

    def frozen_features(self, images: Tensor) -> Tensor:
        return (
            self.backbone.vit(images, pooled_blocks=self.pooled_blocks)
            if self.pooled_blocks
            else self.backbone.image(images)
        )

    def encode_images(self, inputs: Tensor) -> Tensor:
        return self.kernel(inputs) if self.is_fitted else inputs[:, : self.backbone.dim]

    def encode_names(self, names: Sequence[str]) -> Tensor:
        if not self.is_fitted:
            return self.backbone.logit_scale * self.text(names)
        row_of = {hashed: row for row, hashed in enumerate(self.name_hashes.tolist())}
        rows = [row_of.get(name_hash(name), -1) for name in names]
        vectors = self.name_vectors[rows]
        if unseen := [index for index, row in enumerate(rows) if row < 0]:
            text = self._centred([names[index] for index in unseen])
            vectors[unseen] = kernel.unseen_vectors(self.kernel, text, self.unseen_bonus.item())
        return vectors

    def logits(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        # With thousands of names, a CPU is faster by half this way round.
        return (text_features @ image_features.T).T

    def _centred(self, names: Sequence[str]) -> Tensor:
        return self.backbone.logit_scale * (self.text(names) - self.text_centre)

    def shot_features(self, shots: Shots) -> Tensor:
        return shots.frozen_features()

    def _fit_leaves(self, head: kernel.Kernel, shots: Shots, features: Tensor, used: Tensor | slice) -> Tensor:
        head.fit(features[used], shots.labels[used], self.part_sizes)
        return kernel.fit_leaves(head, shots.tree, features[used], shots.targets[used], self._centred(self.classnames))

    def after_training(self, shots: Shots) -> None:
        if not len(shots.labels):
            raise ValueError(f"{type(self).__name__} needs training images.")
        tree, features = shots.tree, self.shot_features(shots)
        self.text_centre = self.text(self.classnames).mean(0)
        self.unseen_bonus = features.new_tensor([kernel.unseen_bonus(kernel.shots_per_class(shots.targets))])
        leaf_vectors = self._fit_leaves(self.kernel, shots, features, slice(None))
        vectors = kernel.distil_nodes(self.kernel, tree, features, leaf_vectors)
        # Where a text repeats, the first leaf that has it keeps it.
        node_of = {name_hash(tree.texts[node]): node for node in [*range(1, len(tree)), *reversed(tree.leaf_nodes)]}
        self.name_hashes = torch.tensor(list(node_of), device=vectors.device)
        self.name_vectors = vectors[list(node_of.values())]

    def held_out_logits(self, shots: Shots) -> tuple[Tensor, Tensor] | None:
        features, logits = shots.frozen_features(), []
        labels: list[Tensor] = []
        # Dealt out class by class, so that every fold keeps most of each.
        shuffled = torch.randperm(len(features), device=features.device)
        folds = shuffled[shots.targets[shuffled].argsort(stable=True)].argsort() % FOLDS
        for fold in range(FOLDS):
            held, head = (folds == fold) & (shots.labels >= 0), kernel.Kernel(self.backbone.dim)
            if held.any() and not held.all() and sum(map(len, labels)) < ENOUGH_HELD_OUT:
                vectors = self._fit_leaves(head, shots, features, ~held)
                logits.append(head(features[held][:ENOUGH_HELD_OUT]) @ vectors.T)
                labels.append(shots.labels[held][:ENOUGH_HELD_OUT])
        return (torch.cat(logits), torch.cat(labels)) if labels else None

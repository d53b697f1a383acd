"""The `best` preset: adapt the image tower with low-rank terms, then fit the kernel head on what it gives."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from protect.classifier.saved_model import SavedModel
from protect.classifier.tower import Tower
from protect.encoders.backbone import Backbone
from protect.encoders.block import Adapter
from protect.trainers.method import Shots
from protect.trainers.methods.kernel_head import KernelHead
from protect.trainers.native import register_method

MEAN_SCALE = 8.0  # low, so that the loss is not spent after a few steps


@register_method
class LoRAHead(KernelHead):
    config_keys = {
        "rank": "TRAINER.LORA.RANK",
        "patch_share": "TRAINER.LORA.PATCH_SHARE",
        "by_name": "TRAINER.LORA.BY_NAME",
    }
    prompts_images = True

    def __init__(
        self,
        backbone: Backbone,
        classnames: Sequence[str],
        rank: int = 8,
        patch_share: float = 0.75,
        by_name: bool = True,
    ) -> None:
        """Training sees a random `patch_share` of each image, which saves time and regularises.

        It draws each image to its class's name, or, unless `by_name`, to the mean of its class's images.
        """
        super().__init__(backbone, classnames)
        if rank < 1 or not 0 < patch_share <= 1:
            raise ValueError("TRAINER.LORA needs a RANK of at least 1, and a PATCH_SHARE above 0 and at most 1.")
        self.patch_share, self.by_name = patch_share, by_name
        self._centre: Tensor | None = None
        self._means: dict[str, Tensor] = {}
        self._without_images: set[str] = set()
        vit = backbone.vit
        adapters = [Adapter(torch.randn(2, rank, vit.width) / vit.width**0.5, vit.heads) for _ in vit.blocks]
        self.adapters, self.tower = nn.ModuleList(adapters), Tower([backbone], adapters)
        self.fits_head = True  # `fit` fits its own, on more photos than the adapters saw
        self._zero_shot: dict[tuple[str, ...], Tensor] = {}

    def before_training(self, shots: Shots) -> None:
        tree, self._zero_shot = shots.tree, {}
        has_images = tree.sum_along_paths(shots.targets.bincount(minlength=len(tree)))[tree.leaves] > 0
        self._without_images = {
            name for name, seen in zip(self.classnames, has_images.tolist(), strict=True) if not seen
        }
        if not self.by_name:
            embeddings = shots.frozen_features()[:, : self.backbone.dim]
            self._centre = embeddings.mean(0)
            sums = tree.contains(tree.leaves[:, None], shots.targets).float() @ (embeddings - self._centre)
            self._means = dict(zip(self.classnames, MEAN_SCALE * F.normalize(sums, dim=-1), strict=True))

    def adopt(self, saved: SavedModel) -> SavedModel:
        return super().adopt(saved) if self.fits_head else saved

    def encode_names(self, names: Sequence[str]) -> Tensor:
        if self.fitted or not self.training:
            return super().encode_names(names)
        if self._means:
            return torch.stack([self._means[name] for name in names])
        if (key := tuple(names)) not in self._zero_shot:
            # A leaf without images would only ever be a wrong answer, and the tower would learn to avoid it.
            has_images = torch.tensor([[name not in self._without_images] for name in names])
            self._zero_shot[key] = super().encode_names(names) * has_images.to(self.backbone.device)
        return self._zero_shot[key]

    def _adapted_features(self, images: Tensor) -> Tensor:
        return self.tower.encode(0, images, self.patch_share if self.training else 1.0)

    def encode_images(self, inputs: Tensor) -> Tensor:
        encoded = super().encode_images(self._adapted_features(inputs))
        return F.normalize(encoded - self._centre, dim=-1) if self.training and self._centre is not None else encoded

    def shot_features(self, shots: Shots) -> Tensor:
        return torch.cat([self._adapted_features(images) for images in shots.inputs()])

    def after_training(self, shots: Shots) -> None:
        if self.fits_head:
            super().after_training(shots)

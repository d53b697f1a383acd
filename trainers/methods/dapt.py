"""DAPT (Cho, Kim and Kim, ICCV 2023): spread the classes' text features, and gather each class's images."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from protect.encoders.backbone import Backbone
from protect.encoders.image import ImagePrompt
from protect.trainers.method import Shots, Step, Term
from protect.trainers.native import register_method, register_twin
from protect.trainers.prompts import LearnedContext, check_image_prompt

SETTINGS = ("txt_num_tokens", "vis_num_tokens", "txt_beta", "vis_beta", "txt_rbf_t", "vis_dropout")


@register_twin
@register_method
class DAPT(LearnedContext):
    config_keys = {name: f"TRAINER.DAPT.{name.upper()}" for name in SETTINGS}
    prompts_images = True

    def __init__(
        self,
        backbone: Backbone,
        classnames: Sequence[str],
        txt_num_tokens: int = 16,
        vis_num_tokens: int = 16,
        txt_beta: float = 0.1,
        vis_beta: float = 0.1,
        txt_rbf_t: float = 2.0,
        vis_dropout: float = 0.0,
    ) -> None:
        super().__init__(backbone, classnames, txt_num_tokens)
        check_image_prompt(vis_num_tokens)
        if not 0 <= vis_dropout < 1:
            raise ValueError(f"DAPT's VIS_DROPOUT must be at least 0 and below 1, not {vis_dropout}.")
        bound = math.sqrt(6 / (3 * math.prod(backbone.vit.patch_size) + backbone.vit.width))
        self.vis_ctx = nn.Parameter(torch.empty(1, vis_num_tokens, backbone.vit.width).uniform_(-bound, bound))
        self.txt_beta, self.vis_beta = txt_beta, vis_beta
        self.txt_rbf_t, self.vis_dropout = txt_rbf_t, vis_dropout

    def encode_images(self, inputs: Tensor) -> Tensor:
        if self.training and self.vis_dropout:  # each image then has a prompt of its own
            return torch.cat([self._encode(one, F.dropout(self.vis_ctx, self.vis_dropout)) for one in inputs.split(1)])
        return self._encode(inputs, self.vis_ctx)

    def _encode(self, images: Tensor, context: Tensor) -> Tensor:
        return self.backbone.vit(images, ImagePrompt(context[0], normalized=False))

    def before_training(self, shots: Shots) -> None:
        # One row more, for images without a leaf: their label is -1.
        rows, features = len(self.classnames) + 1, shots.frozen_features()
        sums = features.new_zeros(rows, features.shape[1]).index_add(0, shots.labels % rows, features)
        self.prototypes = sums / (shots.labels % rows).bincount(minlength=rows).clamp(min=1)[:, None]

    def terms(self, step: Step) -> dict[str, Term]:
        spread = (step.image_features - self.prototypes[step.labels]).square().mean(-1)
        count = len(step.text_features)
        squared_distances = 2 - 2 * step.text_features @ step.text_features.T  # of unit vectors
        closeness = torch.exp(-self.txt_rbf_t * squared_distances)
        return {
            "intra": Term(self.vis_beta, (spread * (step.labels >= 0)).mean()),
            "inter": Term(self.txt_beta, closeness.triu(1).sum() / max(math.comb(count, 2), 1)),
        }

    def name_for_upstream(self, key: str) -> str | None:
        return "ctx" if key == "txt_ctx" else key

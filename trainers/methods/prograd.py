"""ProGrad (Zhu et al., ICCV 2023): drop the part of the gradient that works against zero-shot CLIP."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from protect.encoders.backbone import Backbone
from protect.trainers.method import Step
from protect.trainers.methods.coop import CONTEXT_KEYS
from protect.trainers.native import register_method, register_twin
from protect.trainers.prompts import DEFAULT_TEMPLATE, NAME_LAST_TEMPLATES, FrozenText, LearnedContext, padded_template


@register_twin
@register_method
class ProGrad(LearnedContext):
    config_keys = CONTEXT_KEYS | {"temperature": "LOSS.T", "strength": "LOSS.LAMBDA", "dataset": "DATASET.NAME"}

    def __init__(
        self,
        backbone: Backbone,
        classnames: Sequence[str],
        n_ctx: int = 16,
        ctx_init: str = "",
        temperature: float = 1.0,
        strength: float = 1.0,
        dataset: str = "",
    ) -> None:
        """Any `ctx_init` means the dataset's template, padded in front with zero vectors."""
        start = padded_template(n_ctx, dataset) if ctx_init else (n_ctx, "", False, 0)
        super().__init__(backbone, classnames, *start)
        self.temperature, self.strength = temperature, strength
        self.teacher = FrozenText(backbone, [NAME_LAST_TEMPLATES.get(dataset, DEFAULT_TEMPLATE)])

    def distillation_loss(self, step: Step) -> Tensor:
        teacher = self.logits(step.frozen_features(), self.teacher(self.classnames))
        soft = self.temperature
        return soft**2 * F.cross_entropy(step.logits / soft, (teacher / soft).softmax(-1))

    def gradients(self, loss: Tensor, step: Step, gradients_of: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        (task,), (general,) = gradients_of(loss), gradients_of(self.distillation_loss(step))
        direction = F.normalize(general.flatten(), dim=0).view_as(general)
        return [task - self.strength * torch.sum(task * direction).clamp(max=0) * direction]

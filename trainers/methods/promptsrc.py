"""PromptSRC (Khattak et al., ICCV 2023): deep prompts in both towers, held near CLIP and averaged over epochs."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from open_clip import OPENAI_IMAGENET_TEMPLATES
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from protect.encoders.backbone import Backbone
from protect.trainers.method import Shots, Step, Term
from protect.trainers.methods import ivlp
from protect.trainers.native import register_method, register_twin
from protect.trainers.prompts import FrozenText

TEACHER_TEMPLATES = [template("{}") for template in OPENAI_IMAGENET_TEMPLATES[:60]]
SETTINGS = (*ivlp.SETTINGS, "text_loss_weight", "image_loss_weight", "gpa_mean", "gpa_std")


@register_twin
@register_method
class PromptSRC(ivlp.IVLP):
    config_keys = {name: f"TRAINER.PROMPTSRC.{name.upper()}" for name in SETTINGS}
    average: Tensor

    def __init__(
        self,
        backbone: Backbone,
        classnames: Sequence[str],
        n_ctx_text: int = 4,
        n_ctx_vision: int = 4,
        ctx_init: str = "a photo of a",
        prompt_depth_text: int = 9,
        prompt_depth_vision: int = 9,
        text_loss_weight: float = 25.0,
        image_loss_weight: float = 10.0,
        gpa_mean: float = 15.0,
        gpa_std: float = 1.0,
    ) -> None:
        super().__init__(
            backbone, classnames, n_ctx_text, n_ctx_vision, ctx_init, prompt_depth_text, prompt_depth_vision
        )
        self.text_weight, self.image_weight = text_loss_weight, image_loss_weight
        self.gpa_mean, self.gpa_std = gpa_mean, gpa_std
        self.teacher = FrozenText(backbone, TEACHER_TEMPLATES, normalize_each=False)
        self.register_buffer("average", torch.zeros(sum(p.numel() for p in self.parameters())), persistent=False)

    def terms(self, step: Step) -> dict[str, Term]:
        images, text = step.frozen_features(), self.teacher(self.classnames)
        teacher = self.logits(images, text).log_softmax(-1)
        divergence = F.kl_div(step.logits.log_softmax(-1), teacher, reduction="sum", log_target=True)
        return {
            "scl_text": Term(self.text_weight, F.l1_loss(step.text_features, text)),
            "scl_image": Term(self.image_weight, F.l1_loss(step.image_features, images)),
            "scl_logits": Term(1.0, divergence / teacher.numel()),
        }

    def after_epoch(self, epoch: int) -> None:
        # A running mean in log space, since a short run's Gaussian weights may all underflow.
        log_weights = -(((torch.arange(1, epoch + 1).double() - self.gpa_mean) / self.gpa_std) ** 2) / 2
        self.average.lerp_(parameters_to_vector(self.parameters()), math.exp(log_weights.log_softmax(0)[-1]))

    def before_training(self, shots: Shots) -> None:
        self.average.copy_(parameters_to_vector(self.parameters()))

    def after_training(self, shots: Shots) -> None:
        parameters = list(self.parameters())
        for parameter, values in zip(parameters, self.average.split([p.numel() for p in parameters]), strict=True):
            parameter.copy_(values.view_as(parameter))

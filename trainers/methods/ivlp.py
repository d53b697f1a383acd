"""IVLP and VPT, the baselines of MaPLe's release: deep prompts that the two towers do not share."""

import re
from collections.abc import Sequence

from torch import Tensor, nn

from protect.encoders.backbone import Backbone
from protect.encoders.image import ImagePrompt
from protect.trainers.method import Method
from protect.trainers.native import register_method, register_twin
from protect.trainers.prompts import (
    DEFAULT_TEMPLATE,
    FrozenText,
    LearnedContext,
    check_image_prompt,
    phrase_start,
    prompt_depth,
    random_vectors,
)

IMAGE_SETTINGS = ("n_ctx_vision", "prompt_depth_vision")
SETTINGS = ("n_ctx_text", "ctx_init", "prompt_depth_text", *IMAGE_SETTINGS)


def deeper_prompts(first: Tensor, depth: int, blocks: nn.ModuleList) -> nn.ParameterList:
    return nn.ParameterList(random_vectors(*first.shape) for _ in prompt_depth(depth, blocks))


class DeepImagePrompts(Method):
    prompts_images = True
    image_ctx: nn.Parameter | None
    deep_image: nn.ParameterList

    def encode_images(self, inputs: Tensor) -> Tensor:
        prompt = None if self.image_ctx is None else ImagePrompt(self.image_ctx, list(self.deep_image))
        return self.backbone.vit(inputs, prompt)

    def name_for_upstream(self, key: str) -> str | None:
        if deep := re.fullmatch(r"(text|image)_encoder\.transformer\.resblocks\.(\d+)\.VPT_shallow", key):
            return f"deep_{deep[1]}.{int(deep[2]) - 1}"
        return "image_ctx" if key == "image_encoder.VPT" else key


@register_twin
@register_method
class IVLP(DeepImagePrompts, LearnedContext):
    config_keys = {name: f"TRAINER.IVLP.{name.upper()}" for name in SETTINGS}

    def __init__(
        self,
        backbone: Backbone,
        classnames: Sequence[str],
        n_ctx_text: int = 2,
        n_ctx_vision: int = 2,
        ctx_init: str = "a photo of a",
        prompt_depth_text: int = 9,
        prompt_depth_vision: int = 9,
    ) -> None:
        """A `prompt_depth_vision` of 0 prompts the text alone."""
        super().__init__(backbone, classnames, *phrase_start(n_ctx_text, ctx_init))
        check_image_prompt(n_ctx_vision)
        self.image_ctx = random_vectors(n_ctx_vision, backbone.vit.width) if prompt_depth_vision else None
        self.deep_text = deeper_prompts(self.ctx, prompt_depth_text, backbone.text.blocks)
        if self.image_ctx is not None:
            self.deep_image = deeper_prompts(self.image_ctx, prompt_depth_vision, backbone.vit.blocks)

    def encode_names(self, names: Sequence[str]) -> Tensor:
        return self.encode_with(names, deep=list(self.deep_text))


@register_twin
@register_method
class VPT(DeepImagePrompts):
    config_keys = {name: f"TRAINER.VPT.{name.upper()}" for name in IMAGE_SETTINGS}

    def __init__(
        self, backbone: Backbone, classnames: Sequence[str], n_ctx_vision: int = 2, prompt_depth_vision: int = 1
    ) -> None:
        super().__init__(backbone, classnames)
        check_image_prompt(n_ctx_vision)
        self.image_ctx = random_vectors(n_ctx_vision, backbone.vit.width)
        self.deep_image = deeper_prompts(self.image_ctx, prompt_depth_vision, backbone.vit.blocks)
        self.text = FrozenText(backbone, [DEFAULT_TEMPLATE])

    def encode_names(self, names: Sequence[str]) -> Tensor:
        return self.text(names)

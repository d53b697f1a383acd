"""TCP (Yao, Zhang and Xu, CVPR 2024): a prompt made from each name's frozen feature, inserted mid-tower."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from open_clip.transformer import QuickGELU
from torch import Tensor, nn

from protect.encoders.backbone import Backbone
from protect.encoders.text import Fork
from protect.trainers.method import Step, Term
from protect.trainers.methods import kgcoop
from protect.trainers.methods.coop import CONTEXT_KEYS
from protect.trainers.native import register_method, register_twin
from protect.trainers.prompts import DEFAULT_TEMPLATE, FrozenText, LearnedContext

ANCHOR_TEMPLATES = kgcoop.ANCHOR_TEMPLATES | {
    "FGVCAircraft": "a photo of an aircraft {}.",
    "Food101": "a photo of a {}, a type of food.",
}
AFTER_CONTEXT = {
    "OxfordPets": "{}, a type of pet.",
    "OxfordFlowers": "{}, a type of flower.",
    "FGVCAircraft": "{}, a type of aircraft.",
    "DescribableTextures": "{} texture.",
    "StanfordCars": "{}, a type of car",
    "Food101": "{}, a type of food.",
    "UCF101": "person doing {}.",
}


@register_twin
@register_method
class TCP(LearnedContext):
    config_keys = CONTEXT_KEYS | {
        "fusion": "TRAINER.TCP.FUSION_WEIGHT",  # ω; 0 leaves the class-aware prompt out
        "block": "TRAINER.TCP.BLOCK",
        "weight": "TRAINER.TCP.KG_WEIGHT",  # 0 gives TCP*
        "dataset": "DATASET.NAME",
    }

    @classmethod
    def config_defaults(cls) -> dict[str, Any]:
        # What its authors' log shows and their config files do not: an edited Dassl, and fp16 parameters.
        as_published = {"OPTIM.ADAM_EPS": 1e-3, "OPTIM.ADAM_FP16_MOMENT": True, "DATALOADER.TRAIN_X.DROP_LAST": False}
        return super().config_defaults() | as_published

    def __init__(
        self,
        backbone: Backbone,
        classnames: Sequence[str],
        n_ctx: int = 4,
        ctx_init: str = "",
        fusion: float = 1.0,
        block: int = 8,
        weight: float = 8.0,
        dataset: str = "",
    ) -> None:
        context = ctx_init.replace("_", " ").split() or ["X"] * n_ctx
        template = " ".join([*context, AFTER_CONTEXT.get(dataset, "{}.")])
        super().__init__(backbone, classnames, len(context), template, from_words=bool(ctx_init))
        if not 0 <= block < len(backbone.text.blocks):
            raise ValueError(f"TRAINER.TCP.BLOCK must be from 0 to {len(backbone.text.blocks) - 1}, not {block}.")
        self.fusion, self.block, self.weight = fusion, block, weight
        self.anchors = FrozenText(backbone, [ANCHOR_TEMPLATES.get(dataset, DEFAULT_TEMPLATE)])
        first, second = nn.Linear(backbone.dim, backbone.dim // 4), nn.Linear(backbone.dim // 4, self.ctx.numel())
        self.meta_net = nn.Sequential(OrderedDict(linear1=first, gelu=QuickGELU(), linear2=second))

    def encode_names(self, names: Sequence[str]) -> Tensor:
        class_aware = self.meta_net(self.anchors(names)).unflatten(1, self.ctx.shape)
        return self.encode_with(names, fork=Fork(self.block, class_aware, self.fusion))

    def terms(self, step: Step) -> dict[str, Term]:
        return {"kg": Term(self.weight, kgcoop.knowledge_loss(step.text_features, self.anchors(self.classnames)))}

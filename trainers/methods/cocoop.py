"""CoCoOp (Zhou et al., CVPR 2022): each image shifts the context."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn

from protect.encoders.backbone import Backbone
from protect.encoders.packing import Sentence
from protect.encoders.text import TextPrompt
from protect.trainers.native import register_method, register_twin
from protect.trainers.prompts import LearnedContext, phrase_or_template


@register_twin
@register_method
class CoCoOp(LearnedContext):
    config_keys = {"n_ctx": "TRAINER.COCOOP.N_CTX", "ctx_init": "TRAINER.COCOOP.CTX_INIT", "dataset": "DATASET.NAME"}

    def __init__(
        self, backbone: Backbone, classnames: Sequence[str], n_ctx: int = 16, ctx_init: str = "", dataset: str = ""
    ) -> None:
        super().__init__(backbone, classnames, *phrase_or_template(n_ctx, ctx_init, dataset))
        hidden = max(backbone.dim // 16, 1)
        first, second = nn.Linear(backbone.dim, hidden), nn.Linear(hidden, backbone.text.width)
        self.meta_net = nn.Sequential(OrderedDict(linear1=first, relu=nn.ReLU(), linear2=second))

    def encode_names(self, names: Sequence[str]) -> list[Sentence]:
        return self.sentences(names)  # they can be encoded only once the image is known

    def logits(self, image_features: Tensor, text_features: list[Sentence]) -> Tensor:
        contexts = self.ctx + self.meta_net(image_features)[:, None, None]
        per_image = self.backbone.text(text_features, TextPrompt(contexts))
        return self.backbone.logit_scale * (per_image @ image_features[..., None])[..., 0]

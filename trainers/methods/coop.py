"""CoOp (Zhou et al., IJCV 2022): learned context around the name."""

from collections.abc import Sequence

from torch import Tensor

from protect import distributed
from protect.encoders.backbone import Backbone
from protect.encoders.text import TextPrompt
from protect.trainers.native import register_method, register_twin
from protect.trainers.prompts import LearnedContext, phrase_or_template, random_vectors

CONTEXT_KEYS = {"n_ctx": "TRAINER.COOP.N_CTX", "ctx_init": "TRAINER.COOP.CTX_INIT"}


@register_twin
@register_method
class CoOp(LearnedContext):
    config_keys = CONTEXT_KEYS | {
        "csc": "TRAINER.COOP.CSC",
        "position": "TRAINER.COOP.CLASS_TOKEN_POSITION",
        "dataset": "DATASET.NAME",
    }

    def __init__(
        self,
        backbone: Backbone,
        classnames: Sequence[str],
        n_ctx: int = 16,
        ctx_init: str = "",
        csc: bool = False,
        position: str = "end",
        dataset: str = "",
    ) -> None:
        super().__init__(backbone, classnames, *phrase_or_template(n_ctx, ctx_init, dataset))
        slots_before_name = {"end": self.n_ctx, "middle": self.n_ctx // 2, "front": 0}
        if position not in slots_before_name:
            raise ValueError(f"CLASS_TOKEN_POSITION must be end, middle or front, not {position!r}.")
        self.slots_before_name = slots_before_name[position]
        if csc and not ctx_init:
            self.ctx = random_vectors(len(classnames), *self.ctx.shape)
            self.scores_any_name = False

    def describe(self) -> str:
        each = "" if self.scores_any_name else " for each class"
        return f"{super().describe()}{each}; the name follows {self.slots_before_name} of them"

    def encode_names(self, names: Sequence[str]) -> Tensor:
        if self.scores_any_name:
            return self.encode_with(names)
        return self.backbone.text(self.sentences(names), TextPrompt(self._own_contexts(list(names))))

    def _own_contexts(self, names: list[str]) -> Tensor:
        # By position where possible, since two classes may share a name.
        for part in (slice(None), distributed.share(len(self.classnames))):
            if names == self.classnames[part]:
                return self.ctx[part]
        if unseen := [name for name in names if name not in self.classnames]:
            raise ValueError(
                f"Class-specific context (CSC) can score only its own classes, not {unseen[0]!r}. "
                "New names and a tree's inner nodes need TRAINER.COOP.CSC False."
            )
        return self.ctx[[self.classnames.index(name) for name in names]]

"""What methods build their prompts from: templates, frozen text features and learned context."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from protect.encoders.backbone import Backbone
from protect.encoders.packing import Sentence
from protect.encoders.prepared import Prepared, once
from protect.encoders.text import Fork, TextPrompt
from protect.trainers.method import Method

MAX_IMAGE_PROMPT = 1000
DEFAULT_TEMPLATE = "a photo of a {}."
ZERO_SHOT_TEMPLATES = {
    "OxfordPets": "a photo of a {}, a type of pet.",
    "OxfordFlowers": "a photo of a {}, a type of flower.",
    "FGVCAircraft": "a photo of a {}, a type of aircraft.",
    "DescribableTextures": "{} texture.",
    "EuroSAT": "a centered satellite photo of {}.",
    "Food101": "a photo of {}, a type of food.",
    "UCF101": "a photo of a person doing {}.",
}
# ProGrad's, which end in the name, so that a context can start as all their other words.
NAME_LAST_TEMPLATES = ZERO_SHOT_TEMPLATES | {
    "OxfordPets": "a type of pet, a photo of a {}.",
    "OxfordFlowers": "a type of flower, a photo of a {}.",
    "FGVCAircraft": "a type of aircraft, a photo of a {}.",
    "DescribableTextures": "a texture of {}.",
    "Food101": "a type of food, a photo of {}.",
}
DATASET_TEMPLATE = "<template>"  # as a CTX_INIT, asks for the dataset's among them


def zero_shot_template(dataset: str) -> str:
    return ZERO_SHOT_TEMPLATES.get(dataset, DEFAULT_TEMPLATE)


class FrozenText:
    """CLIP's own unit features of names, averaged over templates. Each name is encoded once."""

    def __init__(self, backbone: Backbone, templates: Sequence[str], normalize_each: bool = True) -> None:
        self._backbone, self._templates, self._normalize_each = backbone, templates, normalize_each
        self._known: dict[str, Tensor] = {}

    def __call__(self, names: Sequence[str]) -> Tensor:
        return once(names, self, lambda: self._read(names))

    @torch.no_grad()
    def _read(self, names: Sequence[str]) -> Tensor:
        if new := [name for name in dict.fromkeys(names) if name not in self._known]:
            prompts = [(template, name) for template in self._templates for name in new]
            total = self._backbone.read_prompts(prompts, self._normalize_each).unflatten(0, (-1, len(new))).sum(0)
            self._known.update(zip(new, F.normalize(total, dim=-1), strict=True))
        return torch.stack([self._known[name] for name in names])


class FixedPrompt(Method):
    """Zero-shot CLIP. It reads the embedding that begins any method's frozen features."""

    is_zero_shot = True

    def __init__(self, backbone: Backbone, classnames: Sequence[str], templates: Sequence[str]) -> None:
        super().__init__(backbone, classnames)
        self.text = FrozenText(backbone, templates)

    def encode_images(self, inputs: Tensor) -> Tensor:
        return inputs[:, : self.backbone.dim]

    def encode_names(self, names: Sequence[str]) -> Tensor:
        return self.text(names)


def zero_shot_baseline(method: Method, dataset: str) -> Method | None:
    """What a method is measured beside, unless it is zero-shot itself."""
    if method.is_zero_shot:
        return None
    return FixedPrompt(method.backbone, method.classnames, [zero_shot_template(dataset)])


def random_vectors(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


def check_image_prompt(length: int) -> None:
    if not 0 <= length <= MAX_IMAGE_PROMPT:
        raise ValueError(f"An image prompt takes from 0 to {MAX_IMAGE_PROMPT:,} vectors, not {length}.")


def prompt_depth(depth: int, blocks: nn.ModuleList) -> range:
    """The blocks after the first that get prompts of their own."""
    if not 1 <= depth <= len(blocks):
        raise ValueError(f"The prompt depth must be from 1 to this tower's {len(blocks)} blocks, not {depth}.")
    return range(1, depth)


class LearnedContext(Method):
    """`ctx` takes the place of the template's first tokens, and starts as them if `from_words`, but for `zeros`."""

    slots_before_name: int | None = None

    def __init__(
        self,
        backbone: Backbone,
        classnames: Sequence[str],
        n_ctx: int,
        template: str = "",
        from_words: bool = False,
        zeros: int = 0,
    ) -> None:
        super().__init__(backbone, classnames)
        if not 1 <= n_ctx <= (most := backbone.tokenizer.room - 1):
            raise ValueError(f"The context takes from 1 to {most} vectors, not {n_ctx}.")
        self.n_ctx, self.template = n_ctx, template or "X " * n_ctx + "{}."
        words = backbone.tokenizer.encode(self.template.partition("{}")[0])
        if len(words) < n_ctx:
            raise ValueError(f"The prompt {self.template!r} has room for {len(words)} context vectors, not {n_ctx}.")
        self.ctx = random_vectors(n_ctx, backbone.text.width)
        if from_words:
            self.ctx = nn.Parameter(backbone.text.embed(words[:n_ctx]))
            nn.init.zeros_(self.ctx[:zeros])

    def describe(self) -> str:
        return f"Prompt: {self.template!r}, whose first {self.n_ctx} tokens are learned"

    def sentences(self, names: Sequence[str]) -> list[Sentence]:
        template, slots, tokenizer = self.template, (self.n_ctx, self.slots_before_name), self.backbone.tokenizer
        return once(names, (template, *slots), lambda: Prepared(tokenizer.sentence(template, x, *slots) for x in names))

    def encode_names(self, names: Sequence[str]) -> Any:
        return self.encode_with(names)

    def encode_with(self, names: Sequence[str], deep: Sequence[Tensor] = (), fork: Fork | None = None) -> Tensor:
        return self.backbone.text(self.sentences(names), TextPrompt(self.ctx, deep, fork))


def whole_phrase(n_ctx: int, phrase: str) -> tuple[int, str, bool]:
    """CoOp's rule, as `LearnedContext`'s arguments: a phrase sets the context's length."""
    words = phrase.replace("_", " ").split()
    return (len(words), " ".join([*words, "{}."]), True) if words else (n_ctx, "", False)


def padded_template(n_ctx: int, dataset: str) -> tuple[int, str, bool, int]:
    """ProGrad's rule: the context ends as the words of the dataset's template, and zero vectors fill its front."""
    template = NAME_LAST_TEMPLATES.get(dataset, DEFAULT_TEMPLATE)
    words = template.partition("{}")[0].split()
    if (padding := n_ctx - len(words)) < 0:
        raise ValueError(f"The context starts from {' '.join(words)!r}, so N_CTX must be at least {len(words)}.")
    return n_ctx, "X " * padding + template, True, padding


def phrase_or_template(n_ctx: int, phrase: str, dataset: str) -> tuple[int, str, bool, int]:
    return padded_template(n_ctx, dataset) if phrase == DATASET_TEMPLATE else (*whole_phrase(n_ctx, phrase), 0)


def phrase_start(n_ctx: int, phrase: str) -> tuple[int, str, bool]:
    """MaPLe's rule: up to four vectors start as the phrase's first tokens, and its other words stay."""
    return (n_ctx, f"{phrase.replace('_', ' ')} {{}}.", True) if phrase and n_ctx <= 4 else (n_ctx, "", False)

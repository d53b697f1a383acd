"""A frozen model of open_clip or timm. Its text tower is read only when it is first used."""

import hashlib
import json
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from protect.encoders.block import plain_tensors
from protect.encoders.cache import FeatureCache
from protect.encoders.facts import facts_of, stamp_of
from protect.encoders.hardware import choose_device, choose_dtype
from protect.encoders.image import VisionTransformer
from protect.encoders.int8 import Int8Tower
from protect.encoders.pictures import Preprocessing
from protect.encoders.plain import PlainText, PlainTower
from protect.encoders.quantized import weight_limit
from protect.encoders.tensors import tensors_in
from protect.encoders.text import TextEncoder
from protect.encoders.tokenizer import Tokenizer

_LOADING = threading.Lock()
_in_use: "WeakValueDictionary[str, Backbone]" = WeakValueDictionary()
_in_use_last: dict[int, "Backbone"] = {}  # outlives its run, for the next one


class Backbone:
    """Not an `nn.Module`, so that a method which holds one never saves, moves or trains it."""

    def __init__(
        self, name: str, precision: str = "auto", device: torch.device | None = None, **preprocessing: Any
    ) -> None:
        self.device = device or choose_device()
        self.dtype = choose_dtype(precision, self.device)
        self.facts = facts = facts_of(name)
        self.name, self.weights_id, self.dim = facts.name, facts.weights_id, facts.dim
        self.logit_scale = facts.logit_scale  # SigLIP also has a bias, which cancels in a softmax

        chosen = {key: preprocessing.get(key, value) for key, value in facts.preprocessing.items()}
        chosen |= {key: tuple(value) for key, value in chosen.items() if isinstance(value, list)}
        self.preprocessing = Preprocessing(**chosen)
        if self.preprocessing.size != (size := tuple(facts.preprocessing["size"])):
            raise ValueError(f"{name} takes images of {size} pixels, not {self.preprocessing.size}.")
        self.uses_int8 = bool(
            precision == "int8" and facts.vit and self.device.type == "cpu" and weight_limit(self.dtype)
        )

    def _open(self) -> Any:
        from protect.encoders.checkpoints import open_checkpoint
        from protect.encoders.inspection import weights_id

        model = open_checkpoint(self.name).model
        if weights_id(model) != self.weights_id:
            raise ValueError(f"The weights of {self.name} were replaced while they were in use.")
        return model

    def _image_tensors(self) -> Mapping[str, Tensor]:
        facts = self.facts
        if stamp_of(self.name, facts.file) != facts.stamp and facts_of(self.name).weights_id != self.weights_id:
            raise ValueError(f"The weights of {self.name} were replaced while they were in use.")
        tensors = tensors_in(facts.file) if facts.is_verbatim else self._open().state_dict()
        return plain_tensors(tensors, facts.image_prefix)

    @cached_property
    def image(self) -> VisionTransformer | PlainTower:
        """Always in floating point."""
        if self.facts.vit:
            return VisionTransformer(self._image_tensors(), self.dtype, **self.facts.vit).to(self.device)
        return PlainTower(self._open().visual if self.facts.has_text else self._open(), self.dtype).to(self.device)

    @cached_property
    def preset_image(self) -> Int8Tower | VisionTransformer | PlainTower:
        """For inference without prompts or adapters."""
        if self.uses_int8 and self.facts.vit:
            return Int8Tower(self._image_tensors(), self.dtype, **self.facts.vit)
        return self.image

    @property
    def vit(self) -> VisionTransformer:
        if not isinstance(self.image, VisionTransformer):
            raise ValueError(f"This method works inside a ViT image tower, and {self.name} has none. Try ViT-B/16.")
        return self.image

    @cached_property
    def tokenizer(self) -> Tokenizer:
        from open_clip import SimpleTokenizer

        self._check_causal()
        length = self.facts.architecture["text_cfg"].get("context_length", 77)
        return Tokenizer(SimpleTokenizer(context_length=length))

    @cached_property
    def text(self) -> TextEncoder:
        """The text tower that takes learned prompts."""
        self._check_causal()
        model, activation = self._open(), "quick_gelu" if self.facts.architecture["quick_gelu"] else "gelu"
        tower = getattr(model, "text", model)
        heads = tower.transformer.resblocks[0].attn.num_heads
        return TextEncoder(plain_tensors(tower.state_dict()), self.dtype, heads, activation).to(self.device)

    @property
    def towers_in_use(self) -> list[nn.Module]:
        return [tower for name in ("image", "text") if (tower := vars(self).get(name))]

    def _check_causal(self) -> None:
        if differences := self.facts.text_differences:
            raise ValueError(
                f"Learned prompts need CLIP's own causal text tower, and that of {self.name} differs in "
                f"{', '.join(differences[:3])}. Use ViT-B/16 or another of OpenAI's, LAION's or DataComp's CLIP "
                "models. The presets and zero-shot CLIP work with this one."
            )

    def read_prompts(self, prompts: Sequence[tuple[str, str]], unit: bool = True) -> Tensor:
        """[prompt, dim] features of templates filled with names, by any kind of text tower."""
        if self.facts.has_text and self.facts.text_differences:
            return PlainText(self._open(), self.name, self.facts.architecture, self.dtype, self.device)(prompts, unit)
        alike = groupby(prompts, key=lambda prompt: prompt[0])  # they share their first tokens
        return torch.cat([self.text([self.tokenizer.sentence(*p) for p in group], unit=unit) for _, group in alike])

    def _cache(self, kind: str, *settings: Any) -> FeatureCache:
        """Named for all that decides its features: the weights' files, the architecture and the arithmetic."""
        label = Path(self.name).name if os.path.isabs(self.name) else self.name
        own = [self.weights_id, self.facts.stamp, self.facts.architecture, str(self.dtype), self.device.type]
        return FeatureCache(f"{label}-{kind}", fingerprint([*own, kind, *settings]))

    @cached_property
    def text_cache(self) -> FeatureCache:
        return self._cache("names")

    def cache(self, kind: str, *settings: Any) -> FeatureCache:
        """For features of `image`, which depend on these settings besides."""
        return self._cache(kind, asdict(self.preprocessing), *settings)

    def preset_cache(self, kind: str) -> FeatureCache:
        """For features of `preset_image`."""
        tower = self.preset_image
        return self.cache(f"{kind}-int8", tower.arithmetic) if isinstance(tower, Int8Tower) else self.cache(kind)


def fingerprint(settings: object, tensors: Sequence[Tensor] = ()) -> str:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def shared_backbone(
    name: str, precision: str, device: torch.device, preprocessing: Mapping[str, Any] | None = None
) -> Backbone:
    """Models in use at once, and the runs of a sweep, share one backbone for as long as its files are the same."""
    with _LOADING:
        facts = facts_of(name)
        chosen = {**facts.preprocessing, **(preprocessing or {})}
        arithmetic = [str(choose_dtype(precision, device)), precision == "int8", str(device)]
        key = fingerprint([facts.name, facts.stamp, arithmetic, chosen])
        _in_use[key] = _in_use_last[0] = _in_use.get(key) or Backbone(name, precision, device, **chosen)
        return _in_use[key]

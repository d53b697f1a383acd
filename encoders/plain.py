"""Towers that the fast encoders cannot run, run by their own library."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends import cudnn

from protect.encoders.facts import local_folder
from protect.encoders.tokenizer import check_room

TEXT_BATCH = 32


def _autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype != torch.float32)


@contextmanager
def _without_tf32(device: torch.device) -> Iterator[None]:
    """By default, cuDNN rounds the inputs of an fp32 convolution to ten bits."""
    if device.type != "cuda":
        yield
        return
    conv = cudnn.conv  # type: ignore[attr-defined]
    # Not `cudnn.flags`, which raises in a program that has set this itself.
    before, conv.fp32_precision = conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        conv.fp32_precision = before


class PlainTower(nn.Module):
    """A ResNet, or another image tower that takes no prompts. timm's transformers give their blocks' features."""

    def __init__(self, tower: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.tower, self.dtype = copy.deepcopy(tower).float(), dtype  # a copy, since its file may be replaced
        trunk = getattr(tower, "trunk", tower)
        is_transformer = all(hasattr(trunk, name) for name in ("blocks", "num_prefix_tokens", "forward_intermediates"))
        self.depth = len(trunk.blocks) if is_transformer else 0
        self.width: int = trunk.embed_dim if is_transformer else 0

    def forward(self, images: Tensor, pooled_blocks: Sequence[int] = ()) -> Tensor:
        blocks = []
        with _autocast(images.device, self.dtype), _without_tf32(images.device):
            if pooled_blocks:
                trunk = getattr(self.tower, "trunk", self.tower)
                tokens, blocks = trunk.forward_intermediates(images, sorted(pooled_blocks), output_fmt="NLC")
                features = trunk.forward_head(tokens)
                features = features if trunk is self.tower else self.tower.head(features)
            else:
                features = self.tower(images)
        features = features["pooled"] if isinstance(features, dict) else features
        features = features[0] if isinstance(features, tuple) else features
        pooled = (F.layer_norm(patches.float().mean(1), [self.width]) for patches in blocks)
        return torch.cat([F.normalize(features.float(), dim=-1), *pooled], dim=1)


class PlainText:
    """A text tower that is not CLIP's causal one, with its own tokenizer."""

    def __init__(self, model: Any, name: str, config: dict[str, Any], dtype: torch.dtype, device: torch.device) -> None:
        del model.visual
        self._model, self._dtype, self._device = model.to(device, torch.float32), dtype, device
        self._tokenize = _tokenizer(name, config.get("text_cfg", {}))

    def __call__(self, prompts: Sequence[tuple[str, str]], unit: bool) -> Tensor:
        texts = [(template.replace("{}", name.replace("_", " ")), name) for template, name in prompts]
        tokens = torch.stack([self._tokenize(text, name) for text, name in texts]).to(self._device)
        with _autocast(self._device, self._dtype):
            parts = [self._model.encode_text(batch, normalize=False) for batch in tokens.split(TEXT_BATCH)]
        features = torch.cat(parts).float()
        return F.normalize(features, dim=-1) if unit else features


def _tokenizer(backbone: str, config: dict[str, Any]) -> Callable[[str, str], Tensor]:
    """From a sentence, and the name in it for errors, to padded token ids."""
    import open_clip

    from protect.encoders.checkpoints import resolve

    length, options = config.get("context_length", 77), config.get("tokenizer_kwargs") or {}
    needs_transformers = config.get("hf_model_name") or config.get("tokenizer_mode") or set(options) - {"clean"}
    if config.get("hf_tokenizer_name") and not needs_transformers:
        clean = open_clip.tokenizer.get_clean_fn(options.get("clean", "whitespace"))
        fast, padding = _fast_tokenizer(backbone, config["hf_tokenizer_name"])

        def by_tokenizers(text: str, name: str) -> Tensor:
            ids = list(map(int, fast.encode(clean(text)).ids))
            check_room(name, len(ids) - length, length)
            return torch.tensor(ids + [padding] * (length - len(ids)))

        return by_tokenizers

    try:
        theirs = open_clip.get_tokenizer(resolve(backbone)[0])
    except ImportError as error:
        raise ValueError(f"The tokenizer of {backbone} needs `pip install {error.name}`.") from error

    def by_open_clip(text: str, name: str) -> Tensor:
        check_room(name, len(theirs.encode(text)) + 2 - length, length)
        return theirs([text])[0]

    return by_open_clip


def _fast_tokenizer(backbone: str, repository: str) -> tuple[Any, int]:
    """SigLIP's, without `transformers`. Returns it with its padding token."""
    from tokenizers import Tokenizer

    from protect.encoders.checkpoints import hub_file

    folder = local_folder(backbone)
    vocabulary, settings = (
        folder / name if folder and (folder / name).exists() else Path(hub_file(repository, name))
        for name in ("tokenizer.json", "tokenizer_config.json")
    )
    tokenizer: Any = Tokenizer.from_file(str(vocabulary))
    if hasattr(tokenizer, "compile"):  # since tokenizers 1.0, which `transformers` does not allow yet
        tokenizer = tokenizer.compile()
    padding = json.loads(settings.read_bytes())["pad_token"]
    padding = padding["content"] if isinstance(padding, dict) else padding
    return tokenizer, int(tokenizer.encode(padding, add_special_tokens=False).ids[0])

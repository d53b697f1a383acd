"""From the names in a user's tree to text features."""

import hashlib
import re
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from protect.encoders.backbone import Backbone
from protect.hierarchy.tree import ROOT, Tree, name_key

TEMPLATES = ("a photo of a {}.", "a bad photo of the {}.", "itap of a {}.")
KIND = ", a type of "


@cache
def _wnid_names() -> dict[str, str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-22k")
    return {wnid: info.label_name_to_description(wnid) for wnid in info.label_names()}


def spoken(name: str) -> str:
    """Words for a folder's spelling: `Granny-Smith`, `AnnualCrop`, `001.Sooty_Albatross` or a wnid."""
    if re.fullmatch(r"n\d{8}", name):
        return _wnid_names().get(name, name).partition(",")[0]
    if " " not in name:
        name = re.sub(r"^(n\d{8}[-_]|\d+\.|0\d+[-_])(?=[^\W\d_]{2})", "", name)
        name = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|(?<=[^\W\d_])-(?=[^\W\d_])", " ", name)
    return " ".join(name.replace("_", " ").split()) or name


def with_kind(tree: Tree, node: int) -> str:
    """`Conference, a type of Pear`."""
    own, parent = spoken(tree.texts[node]), tree.parents[node]
    kind = spoken(tree.texts[parent]).partition(KIND)[0]
    return own if parent == ROOT or KIND in own or name_key(kind) == name_key(own) else own + KIND + kind


class NameReader:
    """Unit text features on the CPU. Each prompt is read once, and then comes from the cache."""

    def __init__(self, backbone: Backbone, templates: Sequence[str] = TEMPLATES) -> None:
        self.backbone, self.templates = backbone, templates

    def __call__(self, texts: Sequence[str]) -> Tensor:
        return F.normalize(self.each(texts).sum(0), dim=-1)

    def each(self, texts: Sequence[str]) -> Tensor:
        """[template, text, dim]."""
        return self._read(list(map(spoken, texts)), self.templates)

    def prompts(self, tree: Tree) -> Tensor:
        """[2, leaf, dim]: by their names alone, and with their parents'."""
        in_context = [with_kind(tree, leaf) for leaf in tree.leaf_nodes]
        return torch.stack([self(tree.leaf_texts), self._read(in_context, self.templates[:1])[0]])

    @torch.no_grad()
    def _read(self, names: Sequence[str], templates: Sequence[str]) -> Tensor:
        prompts = [(template, name) for template in templates for name in names]
        keys = {prompt: hashlib.sha256(repr(prompt).encode(errors="replace")).digest() for prompt in prompts}
        cache = self.backbone.text_cache
        rows = cache.get(list(keys.values()))
        if new := [prompt for prompt, key in keys.items() if key not in rows]:
            read = dict(zip(map(keys.__getitem__, new), self.backbone.read_prompts(new).cpu().numpy(), strict=True))
            cache.put(read)
            rows |= read
        features = torch.from_numpy(np.stack([rows[keys[prompt]] for prompt in prompts]))
        return features.view(len(templates), len(names), -1)

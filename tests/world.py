"""A small world of photos that is hard in the ways that real ones are, for a tiny random backbone.

A class is a texture near its parent's, a scene adds one of its own, and a burst repeats a scene. The backbone's text
side is made to know each name roughly, as a trained one does.
"""

import zlib
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from protect.encoders.backbone import Backbone
from tests.support import write_backbone

KINDS = ("apple", "pear", "cat", "dog")
LEAVES = [f"{kind}/{kind} {letter}" for kind in KINDS for letter in "abcd"]
SCENE_NOISE, NAME_NOISE = 30.0, 0.4


def texture(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode())).normal(size=(8, 8, 3))


def photo(name, scene, shot=0, noise=SCENE_NOISE):
    """`name` is a leaf's, such as `apple a`, or `snake`, which is of another world."""
    kind = name.split()[0]
    ground = 128 + (-80 if kind == "snake" else 45) * texture("world")
    tile = ground + 16 * texture(kind) + 13 * texture(name, "own")
    tile += noise * texture(name, scene) + 4 * texture(name, scene, shot)
    return Image.fromarray(np.tile(tile, (4, 4, 1)).clip(0, 255).astype(np.uint8))


def write(folder, counts, first_scene=0, burst=1):
    """`counts` is the number of scenes of every leaf, or of each by its path."""
    for path, count in (dict.fromkeys(LEAVES, counts) if isinstance(counts, int) else counts).items():
        for scene in range(first_scene, first_scene + count):
            (folder / path).mkdir(parents=True, exist_ok=True)
            for shot in range(burst):
                photo(path.rpartition("/")[2], scene, shot).save(folder / path / f"{scene}-{shot}.png")
    return folder


def knowing_backbone(folder, monkeypatch):
    """The folder of a backbone whose text features point at the photos that they name."""
    vision = {"image_size": 32, "layers": 3, "width": 96, "head_width": 16, "patch_size": 8}
    backbone = Backbone(str(write_backbone(folder, seed=7, vision_cfg=vision, embed_dim=64)), "fp32")

    def embedding(names):
        pixels = [backbone.preprocessing.pixels(photo(name, 0, noise=0)) for name in names]
        return backbone.image(backbone.preprocessing.normalize(pixels, backbone.device)).mean(0).cpu()

    centre = embedding([path.partition("/")[2] for path in LEAVES])

    @cache
    def text(name):
        own = F.normalize(embedding([name.removesuffix(" organic")]) - centre, dim=0)
        error = F.normalize(torch.tensor(texture(name, "text")).flatten()[:64].float(), dim=0)
        both = 0.55 * error if name == "thing" else own + NAME_NOISE * error
        return F.normalize(both - (both @ centre) * centre / centre.square().sum() + 0.5 * centre, dim=0)

    def read_prompts(self, prompts, unit=True):
        return torch.stack([text(name.partition(",")[0].lower()) for _, name in prompts]).to(self.device)

    monkeypatch.setattr(Backbone, "read_prompts", read_prompts)
    return str(folder)

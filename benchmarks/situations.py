"""Collections as people have them, drawn from a dataset's pool of encoded photos."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from benchmarks.photos import NAMES, collection
from protect.atomic import appearing
from protect.classifier.estimation import rank_in_class
from protect.classifier.guessing import MOST_UNLABELLED
from protect.classifier.photos import Photos
from protect.classifier.regression import labels_of
from protect.classifier.tower import Tower, open_backbones
from protect.datasets.base import Datum
from protect.encoders.cache import cache_folder
from protect.encoders.hardware import choose_device
from protect.encoders.image_files import open_picture
from protect.hierarchy.tree import Tree, name_key
from protect.labelled import encode_photos

DEALT = (0, 1, 2, 4, 16, 16)
BURST_SCENES = 4  # a class's first photos that bursts are made of; a draw takes all but one
STRANGERS = 200  # from each other dataset


def burst_of(item: Datum) -> list[Datum]:
    """The photo, and two more as a hand would take them: shifted, turned a little, and brighter or darker."""
    generator, shots = random.Random(Path(item.impath).name), [item]
    for index in (1, 2):
        path = cache_folder() / "bursts" / f"{Path(item.impath).parent.name}-{Path(item.impath).stem}-{index}.png"
        angle, left, top, light = (
            generator.uniform(*span) for span in ((-4, 4), (0.02, 0.08), (0.02, 0.08), (0.9, 1.1))
        )
        if not path.exists():
            image = open_picture(item.impath)
            width, height = image.size
            box = left * width, top * height, (left + 0.9) * width, (top + 0.9) * height
            moved = image.rotate(angle, Image.Resampling.BICUBIC).resize(image.size, Image.Resampling.BICUBIC, box)
            with appearing(path) as partial:
                ImageEnhance.Brightness(moved).enhance(light).save(partial)
        shots.append(replace(item, impath=str(path)))
    return shots


def _words(names: Sequence[str]) -> set[str]:
    return {word.rstrip("s") for name in names for word in name_key(name).replace("-", " ").split()}


@dataclass
class Encoded:
    """One dataset through one backbone. `split` is `test`, or `val` for the photos that no draw trains on."""

    name: str
    backbone: str
    split: str
    precision: str = "auto"

    @cached_property
    def tower(self) -> Tower:
        return Tower(open_backbones(self.backbone, self.precision, choose_device()))

    @cached_property
    def tree(self) -> Tree:
        return collection(self.name).tree

    def encode(self, items: Sequence[Datum]) -> Photos:
        return encode_photos(self.tower, items, self.tree, 256, None)

    def items(self, photos: Photos) -> list[Datum]:
        own = collection(self.name)
        item_at = {item.impath: item for item in (*own.pool, *own.val, *own.test)}
        return [item_at[path] for path in photos.paths]

    def labels(self, photos: Photos) -> Tensor:
        return labels_of(self.tree, photos.targets)

    @cached_property
    def pool(self) -> Photos:
        return self.encode(collection(self.name).pool)

    def draw(self, counts: Sequence[int], seed: int) -> tuple[Photos, Photos]:
        """That many photos of each class, or all that it has; and the photos to measure on."""
        labels, own = self.labels(self.pool), collection(self.name)
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
        ranks = rank_in_class(labels[order])[order.argsort()]
        if self.split == "test" or own.val:
            return self.pool.where(ranks < torch.tensor(counts)[labels]), self.held_out
        is_shot = ranks < torch.tensor(counts).minimum(labels.bincount() - 4)[labels]
        return self.pool.where(is_shot), self.pool.where(~is_shot & (ranks >= labels.bincount()[labels] - 60))

    @cached_property
    def held_out(self) -> Photos:
        return self.encode(getattr(collection(self.name), self.split))

    def counts(self, situation: str, seed: int) -> list[int]:
        """A number of shots, `dealt`, `tail`, or `absent`: a tenth of the classes have no photos."""
        classes = len(self.tree.leaves)
        places = random.Random(seed).sample(range(classes), classes)
        if situation == "dealt":
            return [DEALT[place % len(DEALT)] for place in places]
        if situation == "tail":
            most = int(self.labels(self.pool).bincount().max())
            return [round(most ** (1 - place / (classes - 1))) for place in places]
        if situation == "absent":
            return [0 if place < round(classes / 10) else 16 for place in places]
        return [int(situation)] * classes

    def bursts(self, seed: int) -> tuple[Photos, Photos]:
        labels = self.labels(self.pool)
        ranks = rank_in_class(labels)
        chosen = (ranks < BURST_SCENES) & (ranks != (labels + seed) % BURST_SCENES)
        items = [item for item, is_chosen in zip(collection(self.name).pool, chosen, strict=True) if is_chosen]
        measured = self.held_out if self.split == "test" or collection(self.name).val else self.pool.where(ranks >= 8)
        return self.encode([shot for item in items for shot in burst_of(item)]), measured

    def unlabelled(self, train: Photos, measured: Photos, is_messy: bool, seed: int) -> tuple[Tensor, Photos]:
        """Features of the pool's other photos, and the photos to measure on, which are none of them."""
        generator = torch.Generator().manual_seed(seed)
        if self.split == "val" and not collection(self.name).val:
            measured = measured.where(rank_in_class(measured.targets) % 3 == 0)
        taken = {*train.paths, *measured.paths}
        others = self.pool.where(torch.tensor([path not in taken for path in self.pool.paths]))
        features = others.features
        if is_messy:  # each class keeps from none to all of its photos, and a fifth are strangers
            shares = torch.rand(len(self.tree), generator=generator).square()
            features = features[torch.rand(len(others), generator=generator) < shares[others.targets]]
            strangers = replace(self, split="val").strangers.half()
            chosen = torch.randperm(len(strangers), generator=generator)[: len(features) // 4]
            features = torch.cat([features, strangers[chosen]])
        return features[torch.randperm(len(features), generator=generator)[:MOST_UNLABELLED]], measured

    @cached_property
    def strangers(self) -> Tensor:
        """Features of the other datasets' photos, but for classes whose name or parent shares a word with this tree."""
        known, items = _words(self.tree.names[1:]), []
        for other in (collection(name) for name in NAMES if name != self.name):
            paths = [other.tree.path(leaf)[-2:] for leaf in other.tree.leaf_nodes]
            source = other.test if self.split == "test" else other.pool
            unrelated = [replace(item, label=0) for item in source if not known & _words(paths[item.label])]
            items += random.Random(0).sample(unrelated, min(STRANGERS, len(unrelated)))
        return self.encode(items).features.float()

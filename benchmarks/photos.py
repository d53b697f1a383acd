"""The five datasets that the presets are measured on, each as a pool to draw shots from and a test set."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from benchmarks.measure import DATA
from protect.datasets.base import Datum
from protect.datasets.build import build_dataset
from protect.datasets.own import place_in_tree, read_labelled, tree_of_labels
from protect.datasets.splits import pick_shots
from protect.hierarchy.building import tree_from_paths
from protect.hierarchy.tree import Tree
from protect.trainers.config import build_config

# The registered name, the tree, and at most how many images a class are in the pool and in the test set.
REGISTERED = {
    "CIFAR-100": ("Cifar100", "", 48, 30),
    "Caltech101": ("Caltech101", "wordnet", 32, 0),
    "EuroSAT": ("EuroSAT", "none", 100, 150),
    "Flowers102": ("OxfordFlowers", "wordnet", 32, 0),
}
NAMES = (*REGISTERED, "Grocery")
EUROSAT_KINDS = {  # model-labelled
    "farmland": ("Annual Crop Land", "Permanent Crop Land", "Pasture Land"),
    "wild vegetation": ("Forest", "Herbaceous Vegetation Land"),
    "built-up area": ("Highway or Road", "Industrial Buildings", "Residential Buildings"),
    "water": ("River", "Sea or Lake"),
}


@dataclass(frozen=True)
class Collection:
    tree: Tree
    pool: list[Datum]
    test: list[Datum]
    val: Sequence[Datum] = ()  # where the pool's unused photos are too like the shots to validate on


@cache
def collection(name: str) -> Collection:
    if name == "Grocery":
        splits = [read_labelled(DATA / "grocery" / split) for split in ("train", "test", "val")]
        tree = tree_of_labels(splits[0])
        return Collection(tree, *(place_in_tree(split, tree) for split in splits))
    registered, source, pool_size, test_size = REGISTERED[name]
    settings = {"TRAINER.NAME": "ZeroshotCLIP", "DATASET.ROOT": DATA, "SEED": 1}
    dataset = build_dataset(build_config(settings | {"DATASET.NAME": registered, "DATASET.TREE": source}))
    tree = dataset.tree
    if name == "EuroSAT":
        tree = tree_from_paths((kind, leaf) for kind, leaves in EUROSAT_KINDS.items() for leaf in leaves)
        tree = tree.pruned_to([tree.find(leaf) for leaf in dataset.classnames])
    pool, test = (
        pick_shots(items, size, random.Random(0))
        for items, size in ((dataset.train_x, pool_size), (dataset.test, test_size))
    )
    return Collection(tree, pool, test)

"""Any dataset in the layout of ProTeCt's release: a folder of images, two lists and a pickled tree."""

from collections.abc import Sequence
from pathlib import Path

import torch
from yacs.config import CfgNode

from protect.datasets.base import DatasetBase, Datum, require
from protect.datasets.published import cuts_file, read_cuts, read_image_list, read_pickled_tree
from protect.datasets.registry import DATASET_REGISTRY
from protect.datasets.splits import by_class

FROM_RELEASE = "The lists and trees are in prepro/data/ of github.com/gina9726/ProTeCt."


def release_shots(items: Sequence[Datum], shots: int, seed: int) -> list[Datum]:
    """Each class shuffles its rows with a generator of its own, seeded by its label, and keeps the first."""
    if shots < 1:
        return list(items)
    picked = []
    for group in sorted(by_class(items), key=lambda group: group[0].label):
        order = torch.randperm(len(group), generator=torch.Generator().manual_seed(seed + group[0].label))
        picked += [group[row] for row in order[:shots].tolist()]
    return picked


@DATASET_REGISTRY.register()
class ProTeCtLists(DatasetBase):
    """Its labels are the lists' own, and its shots are the authors' whatever the run's seed."""

    config_defaults = {
        "DATASET.IMAGES": "",  # the folder that the lists' paths start from
        "DATASET.TRAIN_LIST": "",
        "DATASET.TEST_LIST": "",
        "DATASET.HIERARCHY": "",  # tree.npy; MTA uses the cuts beside it, where there are any
        "DATASET.SAMPLER_SEED": 0,
    }

    def __init__(self, cfg: CfgNode) -> None:
        node = cfg.DATASET
        images = require(Path(node.IMAGES), "It should hold the images that the lists name.")
        hierarchy = require(Path(node.HIERARCHY), FROM_RELEASE)
        tree = read_pickled_tree(hierarchy)
        names = tree.leaf_texts

        def listed(path: str) -> list[Datum]:
            rows = read_image_list(require(Path(path), FROM_RELEASE), len(names))
            return [Datum(str(images / file), label, classname=names[label]) for file, label in rows]

        train = [] if cfg.EVAL.ONLY else release_shots(listed(node.TRAIN_LIST), node.NUM_SHOTS, node.SAMPLER_SEED)
        beside = hierarchy.with_name(cuts_file(node.NUM_CUTS))
        cuts = read_cuts(beside, tree) if beside.exists() else None
        super().__init__(train, test=listed(node.TEST_LIST), tree=tree, cuts=cuts)

"""Build the dataset that a config names, with the tree and the classes that it asks for."""

from collections import Counter

from yacs.config import CfgNode

from protect.datasets.base import DatasetBase
from protect.datasets.registry import DATASET_REGISTRY
from protect.datasets.splits import by_class, subsample_classes
from protect.hierarchy.files import read_tree
from protect.hierarchy.reading import WORDNET
from protect.hierarchy.tree import Tree
from protect.hierarchy.wordnet.trees import wordnet_tree


def build_dataset(cfg: CfgNode) -> DatasetBase:
    dataset: DatasetBase = DATASET_REGISTRY.get(cfg.DATASET.NAME)(cfg)
    if cfg.DATASET.TREE:
        dataset.tree, dataset.cuts = _tree_over(dataset, cfg.DATASET.TREE, cfg.DATASET.LEAF_TEXTS), None
    subsample_classes(dataset, cfg.DATASET.SUBSAMPLE_CLASSES)
    if (limit := cfg.DATASET.TEST_PER_CLASS) > 0:
        dataset.test = [item for group in by_class(dataset.test) for item in group[:limit]]
    return dataset


def _tree_over(dataset: DatasetBase, source: str, leaf_texts: str) -> Tree:
    names, ids = dataset.classnames, dataset.class_ids or dataset.classnames
    if source == "none":
        return Tree.flat(names)
    tree = wordnet_tree(ids) if source == WORDNET else read_tree(source)
    try:
        leaves = [tree.find(name) for name in (ids if tree.matches(ids[0]) else names)]
    except ValueError as error:
        raise ValueError(f"{source}: the class {error}") from error
    above = {node for leaf in leaves for node in tree.lineage(leaf)[:-1]}
    if clashes := [leaf for leaf, uses in Counter(leaves).items() if uses > 1 or leaf in above]:
        raise ValueError(f"{source}: each class needs a leaf of its own, and {tree.names[clashes[0]]!r} is not one.")
    return tree.pruned_to(leaves, names if leaf_texts == "dataset" else None)

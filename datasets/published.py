"""The trees, cuts and image lists that Wu, Ho and Vasconcelos published with ProTeCt (MIT licence)."""

import csv
import pickle
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from protect.datasets.downloads import download, has_checksum
from protect.datasets.pickles import Record, load_pickle
from protect.hierarchy.tree import ROOT, Tree

SOURCE = "https://raw.githubusercontent.com/gina9726/ProTeCt/2aa2d7b2cbb3e2f98a9f8b88b56d5e3d9a23ba83/prepro/data"
SHA256 = {
    "cifar100/tree.npy": "bce585ac65acf94a57843a528f2ca7e32ecf25ee4e3f6e03004db72a872058e6",
    "cifar100/treecuts_100_multi.pkl": "3524400ddf7f290df754f05cecf35a37674629fbd9a50ab3b408c46c6f314bd7",
    "cifar100/treecuts_25_multi.pkl": "5f53fbdb14729aadb478a7c45f62c375ae4037f3902fc38218604d8e5a88a61c",
    "imagenet-a/gt_test.txt": "8b1255fe1ef8e3c39d98d5f00399918e3374bd349e24e50c3dd6cebc2e6ff0df",
    "imagenet-a/tree.npy": "b5b44c6fad571d3694ae96a1307d2225d66124e08b27e7ed2cf6bda040d76d1a",
    "imagenet-a/treecuts_25_multi.pkl": "253d6156fce4ead9eeec707693780221dca4c4e40ecaa8778e56dc142da8eb9c",
    "imagenet-r/gt_test.txt": "d3f85611bf09da1182cb5c510c069c3790929a61ff4d2c065293b448cdcf4532",
    "imagenet-r/tree.npy": "134da5c9b4a34115f2cbb8e8dd416832ce068e53884499aef57779bedf16c26b",
    "imagenet-r/treecuts_25_multi.pkl": "a7389f148afd6e3d7178dda819bd0f473dad4e46accb6ab549d2d7665e75d559",
    "imagenet/gt_test.txt": "1612cc14024bc34c2d8ae845a0dfacecbe2b788deb5cf02e89ef24f81a2f8762",
    "imagenet/tree.npy": "d31f1fadede5a94c7842b59775b4e32c648b8bc50073dc3bcb097ba38adbb39b",
    "imagenet/treecuts_25_multi.pkl": "c3daff7800d10be477287bf9e2a1c0f1a08484fbd4e232a1eff4c7ba9b8beca2",
    "sun/gt_test.txt": "b3fb7e0af4e1dc092b4aa7b40bb7db3643bc04bc34ac3b99cd50bdf558bbf810",
    "sun/gt_train.txt": "2200f14766db910df4ef945bd13bcf9f4c5ffa211ef1429aff1fc6cc09d135c6",
    "sun/tree.npy": "f15eec3dee803f3e22a15b9f2cf2f6b0edf8b3e93434f95b2d45d84117d53d2c",
    "sun/treecuts_25_multi.pkl": "85db3f59aacb925cbc5b3faf9b04181f1470d8f86bd8f520cc74cf169062cd36",
}
TREE_GLOBALS = (
    "treelibs.Tree",
    "treelibs.TreeNode",
    "numpy.ndarray",
    "numpy.dtype",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",  # in a tree made with NumPy 2
)


def prompt_text(raw_name: str) -> str:
    """These files number repeated names: `car`, `car_1`."""
    return re.sub(r"\d", "", raw_name).removesuffix("_").replace("_", " ")


def read_pickled_tree(path: Path) -> Tree:
    """Its labels are the authors' own."""
    try:
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            np.lib.format.read_array_header_1_0(file)
            (source,) = load_pickle(file, dict.fromkeys(TREE_GLOBALS, Record)).state[-1]
        nodes = sorted(source.nodes.values(), key=lambda node: node.node_id)
        ids = {node.name: index for index, node in enumerate(nodes)}
        return Tree(
            parents=[ids.get(node.parent, ROOT) for node in nodes],
            names=list(ids),
            texts=[prompt_text(name) for name in ids],
            leaves=[ids[name] for _, name in sorted(source.leaf_nodes.items())],
        )
    except (ValueError, AttributeError, TypeError, KeyError) as error:
        raise ValueError(f"{path} is not a tree of ProTeCt's release: {error}") from error


def read_image_list(path: Path, classes: int) -> list[tuple[PurePosixPath, int]]:
    """Each image, with its label."""
    images = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        for number, row in enumerate(csv.reader(file), 1):
            if len(row) == 3 and row[1].isdecimal() and int(row[1]) < classes:
                images.append((PurePosixPath(row[0]), int(row[1])))
            elif row:
                raise ValueError(f"Line {number} of {path} should be path,label,index with a label below {classes}.")
    return images


def cuts_file(count: int) -> str:
    return f"treecuts_{count}_multi.pkl"


def read_cuts(path: Path, tree: Tree) -> Tensor:
    """[cut, node]."""
    try:
        cuts = torch.load(path, weights_only=True)
        return torch.stack([_find_cut(tree, *cuts[index]) for index in range(len(cuts))])
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError, ValueError, StopIteration) as error:
        raise ValueError(f"{path} does not hold cuts of the tree beside it.") from error


def _find_cut(tree: Tree, texts: Sequence[str], position_of_label: Sequence[int]) -> Tensor:
    """Texts repeat, so a cut's node is the one with its text and exactly its leaves."""
    leaf_counts = tree.sum_of_leaves(torch.ones(len(tree.leaves))).tolist()
    group_sizes = np.bincount(position_of_label)
    cut = torch.zeros(len(tree), dtype=torch.bool)
    for position, leaf in dict(zip(position_of_label, tree.leaf_nodes, strict=True)).items():
        wanted = texts[position], group_sizes[position]
        cut[next(node for node in tree.lineage(leaf) if (tree.texts[node], leaf_counts[node]) == wanted)] = True
    return cut


class Published:
    """The files of one dataset, from `root/protect/name/`, downloaded there if they are missing."""

    def __init__(self, root: Path, name: str) -> None:
        self._folder, self._name = root / "protect" / name, name
        self.tree = read_pickled_tree(self._file("tree.npy"))

    def _file(self, name: str) -> Path:
        path, key = self._folder / name, f"{self._name}/{name}"
        if not path.exists():
            download(f"{SOURCE}/{key}", path, f"sha256:{SHA256[key]}")
        elif not has_checksum(path, f"sha256:{SHA256[key]}"):
            raise ValueError(f"{path} is not the published file: its SHA-256 differs. Delete it to download it again.")
        return path

    def images(self, split: str) -> list[tuple[PurePosixPath, int]]:
        """Each listed image, with its leaf as a node."""
        leaves = self.tree.leaf_nodes
        return [(path, leaves[label]) for path, label in read_image_list(self._file(f"gt_{split}.txt"), len(leaves))]

    def cuts(self, count: int) -> Tensor | None:
        """[cut, node], or None where that many were not published."""
        name = cuts_file(count)
        return read_cuts(self._file(name), self.tree) if f"{self._name}/{name}" in SHA256 else None

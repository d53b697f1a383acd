"""Read and write tree files. `sources` turns files into `records`, and `tree_records` turns those into a tree."""

from protect.hierarchy.files.trees import read_tree
from protect.hierarchy.files.writing import draw, tree_bytes

__all__ = ["draw", "read_tree", "tree_bytes"]

"""A user's own labelled images: nested or flat class folders, or a list of path and label."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from protect.datasets.base import INNER_LABEL, Datum, Labelled, is_image
from protect.datasets.folders import read_folders, walk_images
from protect.datasets.lists import read_list
from protect.hierarchy.building import TreeBuilder
from protect.hierarchy.files.sources import names_of
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import PATH_SEPARATOR, ROOT, Tree, name_key

__all__ = ["Labelled", "place_in_tree", "read_labelled", "tree_of_labels", "understood", "walk_images", "with_names"]


def read_labelled(source: str | os.PathLike[str], reading: Reading | None = None) -> list[Labelled]:
    path, reading = Path(source), reading or Reading()
    if not path.exists():
        raise FileNotFoundError(f"There is no folder or list of images at {path}.")
    if path.is_file() and is_image(path.name):
        raise ValueError(f"{path} is one image. Give a folder of class folders, or a list of path and label.")
    return with_names(read_folders(path) if path.is_dir() else read_list(path, reading), reading)


def with_names(images: list[Labelled], reading: Reading) -> list[Labelled]:
    """With names for the ids, where `reading` has a file of them."""
    if not reading.names:
        return images
    labels = dict.fromkeys(image.names for image in images)
    names = names_of(dict.fromkeys(id_ for label in labels for id_ in label), reading.names, reading)
    named = {label: tuple(names.get(id_, id_) for id_ in label) for label in labels}
    _refuse_merging(named, reading.names)
    return [image._replace(names=named[image.names]) for image in images]


def _refuse_merging(named: dict[tuple[str, ...], tuple[str, ...]], file: object) -> None:
    first_ids: dict[str, str] = {}
    for label, names in named.items():
        id_, name = PATH_SEPARATOR.join(label), PATH_SEPARATOR.join(names)
        first = first_ids.setdefault(name_key(name), id_)
        if name_key(first) != name_key(id_):
            raise ValueError(f"{file} calls both {first} and {id_} {name!r}. Give each class a name of its own.")


def understood(labelled: Sequence[Labelled] = (), tree: Tree | None = None) -> str:
    """One line on how the images and the tree were read, with an example of each."""
    parts = []
    if labelled:
        classes, groups = {image.names for image in labelled}, {image.group for image in labelled} - {""}
        grouped = f" and {len(groups):,} groups" if groups else ""
        example = f"{os.path.basename(labelled[0].path)} as {labelled[0].names[-1]!r}"
        parts.append(f"{len(labelled):,} images in {len(classes):,} classes{grouped}, such as {example}")
    if tree is not None:
        shape = f"{len(tree.leaf_nodes):,} leaves, {len(tree) - 1:,} nodes, {tree.height} levels"
        top = f"{tree.parents.count(ROOT) - 1:,} at the top"
        parts.append(f"{shape}, {top}, such as {tree.full_name(tree.leaf_nodes[0])!r}")
    return "; ".join(parts)


def tree_of_labels(labelled: Sequence[Labelled]) -> Tree:
    builder = TreeBuilder()
    for names, place in sorted({image.names: image.place for image in labelled}.items()):
        builder.add_path(names, place=place)
    return builder.build()


def place_in_tree(labelled: Sequence[Labelled], tree: Tree, reading: Reading | None = None) -> list[Datum]:
    """In order of node and then path, so that neither a list's order nor a disk's decides the shots."""
    counts = Counter(image.names for image in labelled)
    unknown = {names for names in counts if not tree.matches(names[-1])}
    skips = bool(reading and reading.skip_unknown) and len(unknown) < len(counts)
    nodes: dict[tuple[str, ...], int | None] = {}
    for image in labelled:
        if image.names in nodes:
            continue
        if skips and image.names in unknown:
            nodes[image.names] = None
            label = PATH_SEPARATOR.join(image.names)
            print(
                f"Passed over {counts[image.names]:,} images of {label!r}, which is not in the tree ({image.place}).",
                file=sys.stderr,
            )
            continue
        try:
            nodes[image.names] = _node_of(image.names, tree)
        except ValueError as error:
            can_skip = image.names in unknown and len(unknown) < len(counts)
            advice = " To pass over such images, add --skip-unknown." if can_skip else ""
            raise ValueError(f"{image.place}: {error}{advice}") from error

    label_of = {leaf: label for label, leaf in enumerate(tree.leaf_nodes)}
    placed = [(node, image) for image in labelled if (node := nodes[image.names]) is not None]
    placed.sort(key=lambda pair: (pair[0], pair[1].path, pair[1].group))

    def datum(node: int, image: Labelled) -> Datum:
        label, inner = (label_of[node], None) if node in label_of else (INNER_LABEL, node)
        return Datum(image.path, label, 0, tree.names[node], inner, image.group, image.held)

    return [datum(*pair) for pair in placed]


def _node_of(names: tuple[str, ...], tree: Tree) -> int:
    # Images in an inner node's own folder belong to it, even where a leaf below repeats its name.
    exact = [node for node in tree.ending_in(names) if len(tree.lineage(node)) == len(names) > 1]
    return exact[0] if exact else tree.find(names[-1], names[:-1])

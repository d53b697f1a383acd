"""A user's own labelled images: nested or flat class folders, or a list of path and label."""

import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from protect.datasets.base import INNER_LABEL, Datum, is_hidden, is_image
from protect.hierarchy.building import TreeBuilder
from protect.hierarchy.files.cells import Row, column_key, read_rows
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import PATH_SEPARATOR, Tree, name_key

LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "species", "taxon", "name")
SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test"}


class Labelled(NamedTuple):
    path: str
    names: tuple[str, ...]  # its folders, or the parts of its label
    place: str  # for error messages
    group: str = ""  # shared by the photos of one burst or visit


def walk_images(folder: str, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Every image beneath, lazily and in sorted order. Links are followed, unless they lead back up."""
    real = os.path.realpath(folder)
    if real in _above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_dir():
            if not is_hidden(entry.name):
                yield from walk_images(entry.path, _above | {real})
        elif is_image(entry.name):
            yield entry.path


def read_labelled(source: str | os.PathLike[str], reading: Reading | None = None) -> list[Labelled]:
    path = Path(source)
    if not path.exists():
        raise FileNotFoundError(f"There is no folder or list of images at {path}.")
    if path.is_file() and is_image(path.name):
        raise ValueError(f"{path} is one image. Give a folder of class folders, or a list of path and label.")
    return _read_folders(path) if path.is_dir() else _read_list(path)


def _read_folders(root: Path) -> list[Labelled]:
    folders_of = cache(lambda folder: Path(folder).relative_to(root).parts)
    images = [
        Labelled(path, folders_of(os.path.dirname(path)), os.path.dirname(path)) for path in walk_images(str(root))
    ]
    if not images:
        raise ValueError(f"There are no images in {root}.")
    if loose := [image.path for image in images if not image.names]:
        raise ValueError(
            f"{len(loose)} images in {root}, such as {loose[0]}, are in no class folder and have no label."
        )
    top = {name_key(image.names[0]) for image in images}
    if top <= SPLIT_FOLDERS and all(len(image.names) > 1 for image in images):
        raise ValueError(
            f"{root} holds splits rather than classes. Give one of them, such as {root / images[-1].names[0]}."
        )
    return images


def _read_list(file: Path) -> list[Labelled]:
    rows = read_rows(file)
    # The header, and any title, are the rows before the first that names an image.
    first = next((index for index, row in enumerate(rows) if any(map(_names_image, row.cells))), None)
    if first is None:
        raise ValueError(f"{file} names no image files. It should have a row of path and label for each.")
    header, rows = rows[first - 1] if first else None, rows[first:]
    path_column = next(column for column, cell in enumerate(rows[0].cells) if _names_image(cell))
    label_column = _label_column(header, rows, path_column)

    images: dict[str, Labelled] = {}
    for row in rows:
        if header and row.cells == header.cells:
            continue
        name, label = row.cells[path_column], row.cells[label_column]
        if not name or not label:
            raise ValueError(f"{row.place}: the row has no {'label' if name else 'path'}.")
        path = os.path.normpath(file.parent / os.path.expanduser(name.replace("\\", "/")))
        if not os.path.isfile(path):
            raise FileNotFoundError(f"{row.place}: there is no image {path}. Paths start from the list's folder.")
        image = images.setdefault(path, Labelled(path, tuple(label.split(PATH_SEPARATOR)), row.place))
        if name_key(PATH_SEPARATOR.join(image.names)) != name_key(label):
            raise ValueError(f"{row.place}: {name} has a second label, {label!r}, after {image.place}.")
    return list(images.values())


def _names_image(cell: str) -> bool:
    return is_image(cell.replace("\\", "/").rpartition("/")[2])


def _label_column(header: Row | None, rows: Sequence[Row], path_column: int) -> int:
    others = [c for c in range(len(rows[0].cells)) if c != path_column and any(row.cells[c] for row in rows)]
    named = {column_key(header.cells[column]): column for column in others} if header else {}
    chosen = [named[heading] for heading in LABEL_HEADINGS if heading in named][:1] or others
    if len(chosen) != 1:
        raise ValueError(f"{rows[0].place}: cannot tell which column holds the labels. Head it `label`.")
    return chosen[0]


def understood(labelled: Sequence[Labelled] = (), tree: Tree | None = None) -> str:
    """One line on how the images and the tree were read."""
    parts = [f"{len(labelled):,} images in {len({image.names for image in labelled}):,} classes"] if labelled else []
    if tree is not None:
        parts.append(f"{len(tree.leaf_nodes):,} leaves, {len(tree) - 1:,} nodes, {tree.height} levels")
    return "; ".join(parts)


def tree_of_labels(images: Sequence[Labelled]) -> Tree:
    builder = TreeBuilder()
    for names, place in sorted({image.names: image.place for image in images}.items()):
        builder.add_path(names, place=place)
    return builder.build()


def place_in_tree(images: Sequence[Labelled], tree: Tree, reading: Reading | None = None) -> list[Datum]:
    """In order of node and then path, so that neither a list's order nor a disk's decides the shots."""
    label_of = {leaf: label for label, leaf in enumerate(tree.leaf_nodes)}
    nodes: dict[tuple[str, ...], int] = {}
    for image in images:
        if image.names not in nodes:
            # Images in an inner node's own folder belong to it, even where a leaf below repeats its name.
            exact = [node for node in tree.ending_in(image.names) if len(tree.lineage(node)) == len(image.names) > 1]
            try:
                nodes[image.names] = exact[0] if exact else tree.find(image.names[-1], image.names[:-1])
            except ValueError as error:
                raise ValueError(f"{image.place}: {error}") from error
    return [
        Datum(path, label_of.get(node, INNER_LABEL), 0, tree.names[node], None if node in label_of else node)
        for node, path in sorted((nodes[image.names], image.path) for image in images)
    ]

"""What a dataset is: lists of labelled image files, and the tree over their classes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from protect.hierarchy.files.vocabulary import IMAGE_FILE
from protect.hierarchy.tree import Tree

INNER_LABEL = -1


@dataclass(frozen=True, slots=True)
class Datum:
    impath: str
    label: int  # the index of a leaf, or INNER_LABEL
    domain: int = 0
    classname: str = ""
    node: int | None = None  # for an image labelled only with an inner node
    group: str = ""  # shared by the photos of one burst or visit
    held: Any = field(default=None, compare=False)  # a picture in memory, which `impath` then only names

    @property
    def picture(self) -> Any:
        return self.impath if self.held is None else self.held


class Labelled(NamedTuple):
    """A user's image, before it has a place in a tree."""

    path: str
    names: tuple[str, ...]  # its folders, or the parts of its label
    place: str  # for error messages
    group: str = ""
    held: Any = None  # a picture in memory, which `path` then only names


class DatasetBase:
    """A registered dataset is called with the config, and passes its lists to this constructor."""

    config_defaults: ClassVar[dict[str, Any]] = {}  # config keys of its own, such as {"DATASET.SEASON": "summer"}
    class_ids: Sequence[str] = ()  # such as wnids, where they identify the classes better than their names do

    def __init__(
        self,
        train_x: Sequence[Datum] = (),
        val: Sequence[Datum] = (),
        test: Sequence[Datum] = (),
        tree: Tree | None = None,
        cuts: Tensor | None = None,
    ) -> None:
        """Without a tree the classes are flat. Without cuts, MTA is measured on seeded ones."""
        self.train_x, self.val, self.test = list(train_x), list(val or ()), list(test or ())
        self.tree = Tree.flat(class_names([*self.train_x, *self.val, *self.test])) if tree is None else tree
        self.cuts = cuts

    @property
    def classnames(self) -> list[str]:
        return self.tree.leaf_texts

    @property
    def lab2cname(self) -> dict[int, str]:
        return dict(enumerate(self.classnames))

    @property
    def num_classes(self) -> int:
        return len(self.tree.leaf_nodes)

    def node_of(self, item: Datum) -> int:
        return self.tree.leaf_nodes[item.label] if item.node is None else item.node


def class_names(items: Sequence[Datum]) -> list[str]:
    names = {item.label: item.classname for item in items}
    if not names:
        raise ValueError("The dataset has no images.")
    if gaps := sorted(set(range(len(names))) - set(names)):
        raise ValueError(f"Labels must run from 0 without gaps, but no image has label {gaps[0]}.")
    return [names[label] for label in range(len(names))]


def is_hidden(name: str) -> bool:
    """Dot files, and the folders of thumbnails and metadata that macOS and Synology leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image(name: str) -> bool:
    return bool(IMAGE_FILE.search(name)) and not is_hidden(name)


def require(path: Path, what: str) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. {what}")
    return path


def class_folders(folder: Path) -> list[str]:
    names = sorted(entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_hidden(entry.name))
    if not names:
        raise ValueError(f"{folder} has no class folders. Its images belong in one subfolder a class.")
    return names


def read_class_folders(root: Path, folders: Sequence[str], names: Sequence[str]) -> list[Datum]:
    """The images of `root/folders[i]`, in sorted order, with label i."""
    items = []
    for label, (folder, name) in enumerate(zip(folders, names, strict=True)):
        path = str(require(root / folder, f"It should hold the images of {name!r}."))
        files = sorted(filter(is_image, os.listdir(path)))
        if not files:
            raise ValueError(f"{path} has no images. It should hold those of {name!r}.")
        items += [Datum(os.path.join(path, file), label, classname=name) for file in files]
    return items

"""Images in folders, and the classes that those folders stand for."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from protect.datasets.base import Labelled, is_hidden, is_image
from protect.hierarchy.files.ranks import is_alphabetical_index
from protect.hierarchy.tree import name_key

SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?)(?![a-z])")
IMAGE_FOLDER = re.compile(r"(jpeg)?images?|imgs?|photos|pictures")
Folders = tuple[str, ...]


def walk_images(folder: str | os.PathLike[str]) -> Iterator[str]:
    """Every image beneath, lazily and in sorted order. Links are followed, unless they lead back up."""
    return _walk(os.fspath(folder), ())


def _walk(folder: str, above: tuple[Path, ...]) -> Iterator[str]:
    real = Path(os.path.realpath(folder))
    if any(visited.is_relative_to(real) for visited in above):
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        if not above:
            raise
        print(f"Passed over the folder {folder}: {error.strerror}.", file=sys.stderr)
        return
    for entry in entries:
        # Unlike the entry's own test, `isdir` does not fail on a link to itself.
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            if not is_hidden(entry.name):
                yield from _walk(entry.path, (*above, real))
        elif is_image(entry.name):
            yield entry.path


def read_folders(root: Path) -> list[Labelled]:
    paths = list(walk_images(root))
    if not paths:
        raise ValueError(f"There are no images in {root}.")
    parts = {folder: Path(folder).relative_to(root).parts for folder in dict.fromkeys(map(os.path.dirname, paths))}
    if loose := [path for path in paths if not parts[os.path.dirname(path)]]:
        raise ValueError(
            f"{len(loose)} images in {root}, such as {loose[0]}, are in no class folder and have no label."
        )
    classes = classes_of(parts.values(), root)
    return [Labelled(path, classes[parts[folder := os.path.dirname(path)]], folder) for path in paths]


def classes_of(folders: Collection[Folders], root: Path) -> dict[Folders, Folders]:
    """Each folder's class: its path, without the levels that only file things away."""
    _refuse_splits(folders, root)
    first = int(is_alphabetical_index(folders))
    is_wrapped = all(len(names) > first + 1 and IMAGE_FOLDER.fullmatch(name_key(names[-1])) for names in folders)
    return {names: names[first : -1 if is_wrapped else None] for names in folders}


def _refuse_splits(folders: Collection[Folders], root: Path) -> None:
    """Splits are siblings whose names differ only in the split. So `bullet train` beside `test tube` is a class."""
    siblings: dict[tuple[Folders, str], set[str]] = defaultdict(set)
    for names in folders:
        for depth, name in enumerate(names):
            if SPLIT.search(name_key(name)):
                siblings[names[:depth], SPLIT.sub("", name_key(name))].add(name)
    is_one_split = all(len(names) > 1 and SPLIT.fullmatch(name_key(names[0])) for names in folders)
    for (above, _), splits in siblings.items():
        if len(splits) > 1 or is_one_split:
            parent, chosen = root.joinpath(*above), min(splits, key=lambda name: ("train" not in name.lower(), name))
            raise ValueError(
                f"{parent} holds splits rather than classes ({', '.join(sorted(splits))}). "
                f"Give one of them, such as {parent / chosen}, or a list of path and label."
            )

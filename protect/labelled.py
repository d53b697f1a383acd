"""A user's labelled images: their taxonomy, and their features."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from protect.classifier.base import Classifier
from protect.classifier.in_memory import read_in_memory
from protect.classifier.photos import LabelledBatch, Photos
from protect.classifier.tower import Tower
from protect.console import say
from protect.datasets.base import Datum, Labelled
from protect.datasets.own import read_labelled, tree_of_labels, with_names
from protect.encoders.pipeline import naming_all_unreadable, with_progress
from protect.hierarchy.files import read_tree
from protect.hierarchy.reading import WORDNET, Reading
from protect.hierarchy.tree import Tree, name_key

PathLike = str | os.PathLike[str]
BATCH_SIZE = 32


def labelled_from(images: Any, reading: Reading | None) -> list[Labelled]:
    if isinstance(images, str | os.PathLike):
        return read_labelled(images, reading)
    reading = reading or Reading()
    return with_names(read_in_memory(images, reading), reading)


def taxonomy_of(labelled: Sequence[Labelled], source: PathLike | Tree | None, reading: Reading | None) -> Tree:
    if isinstance(source, Tree):
        tree = Tree(**source.to_dict())  # on the CPU
    elif source and source != WORDNET:
        tree = read_tree(Path(source), reading)
    elif not labelled:
        raise ValueError("There is nothing to fit: give images, a tree file, or both.")
    else:
        tree = tree_of_labels(labelled)
        if source == WORDNET:
            from protect.hierarchy.wordnet.trees import wordnet_tree

            if not tree.is_flat:
                raise ValueError(
                    "The images are in nested folders, which are a tree already. Leave out --tree wordnet."
                )
            tree = wordnet_tree(tree.names[1:])
    if len(tree.leaf_nodes) < 2:
        raise ValueError(f"A classifier needs two classes or more, and there is only {tree.leaf_texts[0]!r}.")
    first_with: dict[str, int] = {}
    for leaf in tree.leaf_nodes:
        if (other := first_with.setdefault(name_key(tree.texts[leaf]), leaf)) != leaf:
            raise ValueError(
                f"{tree.full_name(other)!r} and {tree.full_name(leaf)!r} have the same prompt text, "
                f"{tree.texts[leaf]!r}, so they could never be told apart. Give each its own."
            )
    return tree


def labelled_batches(
    encoder: Tower | Classifier, items: Sequence[Datum], batch_size: int, reading: Reading | None
) -> Iterator[LabelledBatch]:
    """An unreadable image is an error, unless `reading` says to pass over it."""
    pictures, remaining, any_read = [item.picture for item in items], iter(items), False
    with naming_all_unreadable(pictures):
        for batch in with_progress(encoder.batches(pictures, batch_size), len(pictures)):
            rows = batch.rows if reading and reading.skip_unreadable else batch.whole()
            pairs = list(zip(batch.entries, remaining, strict=False))
            for entry in batch.entries:
                if entry.error:
                    say(f"Passed over: {entry.error}")
            if readable := [(item, entry.key) for entry, item in pairs if not entry.error]:
                any_read = True
                yield [item for item, _ in readable], [key for _, key in readable], rows
    if not any_read:
        raise ValueError("None of the images can be read.")


def encode_photos(
    encoder: Tower | Classifier, items: Sequence[Datum], tree: Tree, batch_size: int, reading: Reading | None
) -> Photos:
    return Photos.encoded(labelled_batches(encoder, items, batch_size, reading), len(items), tree)

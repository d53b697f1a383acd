"""From a user's unlabelled images to a list that can be corrected, and that `fit` and `update` read."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from protect.classifier.suggestion import GUESSES, Suggestion, Unlabelled
from protect.console import say
from protect.encoders.image_files import name_of
from protect.encoders.pipeline import Batch
from protect.hierarchy.tree import PATH_SEPARATOR, Tree

HEADER = ["path", "label", "probability", "second guess", "third guess", "familiar"]


def not_yet_labelled(batches: Iterable[Batch], known: Collection[bytes]) -> Iterator[Unlabelled]:
    """Without copies, the `known` photos, and those that cannot be read."""
    seen, index = set(known), -1
    for entries, features in batches:
        rows, indices, names, row = [], [], [], -1
        for entry in entries:
            index += 1
            if entry.error:
                say(f"Passed over: {entry.error}")
                continue
            row += 1
            if entry.key not in seen:
                seen.add(entry.key)
                rows.append(row)
                indices.append(index)
                names.append(name_of(entry.picture))
        if rows:
            yield Unlabelled(torch.tensor(indices), names, features[rows])


def list_rows(suggestions: Sequence[Suggestion], tree: Tree) -> list[list[str]]:
    """Paths are absolute, so the list may be kept anywhere. A class has its path only where its name repeats."""
    rows = [HEADER]
    for suggestion in suggestions:
        guesses = suggestion.guesses
        names = [g.label if len(tree.matches(g.label)) == 1 else PATH_SEPARATOR.join(g.path) for g in guesses]
        label, *others = names + [""] * (GUESSES - len(names))
        path, familiar = os.path.abspath(str(suggestion.image)), str(suggestion.familiar).lower()
        rows.append([path, label, f"{guesses[0].probability:.2f}", *others, familiar])
    return rows

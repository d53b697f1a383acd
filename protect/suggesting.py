"""From suggestions to a list that can be corrected, and that `fit` and `update` read."""

import os
from collections.abc import Sequence

from protect.classifier.suggestion import GUESSES, Suggestion
from protect.hierarchy.tree import PATH_SEPARATOR, Tree

HEADER = ["path", "label", "probability", "second guess", "third guess", "familiar"]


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

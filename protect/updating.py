"""What an update does to a model's tree, and how it is told."""

import math
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from shlex import quote

import torch

from protect.classifier.base import Classifier
from protect.classifier.calibration import HeldOut
from protect.classifier.outlook import Outlook
from protect.classifier.photos import Photos
from protect.classifier.preset import HeadClassifier
from protect.datasets.base import Labelled
from protect.hierarchy.changes import Changes
from protect.hierarchy.editing import TreeEditor
from protect.hierarchy.tree import PATH_SEPARATOR, ROOT, Tree, name_key

MISSPELT = 0.85  # a likeness to a known name


def check_can_learn(classifier: Classifier, photos: Photos | None, trainer: str) -> None:
    instead = "Run `protect fit` on all the photos. Without photos, `update` can still change its classes."
    if not isinstance(classifier, HeadClassifier):
        raise ValueError(f"Only a preset's model learns from more photos, and this one is {trainer}'s. {instead}")
    if not classifier.is_zero_shot and not (photos and photos.is_fitted_on.any()):
        raise ValueError(
            "This model has no memory of its photos, so new ones would replace all that it has learned: "
            f"its photos.safetensors is missing, or it was saved in format 1. {instead}"
        )


def edited(
    old: Tree, rename: Mapping[str, str], drop: Collection[str], labelled: Sequence[Labelled], is_typed: bool
) -> Changes:
    """The model's own tree, with the classes that only `labelled` has. `is_typed` labels may be misspelt."""
    editor = TreeEditor(old, rename, drop)
    tree, new = editor.changes.new, []
    for names, place in sorted({image.names: image.place for image in reversed(labelled)}.items()):
        if known := tree.matches(names[-1]):
            above = {name_key(name) for node in known for name in tree.path(node)}
            if len(names) > 1 and name_key(names[-2]) not in above:
                given, own = PATH_SEPARATOR.join(names), tree.full_name(known[0])
                raise ValueError(
                    f"{place}: {given!r} is {own!r} in the model. If it has moved, add --rename {quote(own)} "
                    f"{quote(given)}. If it is another class, give a --tree that has both."
                )
        elif set(old.matches(names[-1])) & set(map(old.find, rename)):
            raise ValueError(f"{place}: {names[-1]!r} is being renamed. Give these photos under its new name.")
        else:
            if is_typed and len(names) == 1:
                _refuse_misspelling(names[0], place, tree)
            new.append(names)
    editor.add(new)
    return editor.changes


def _refuse_misspelling(name: str, place: str, tree: Tree) -> None:
    def letters(text: str) -> str:
        return "".join(filter(str.isalnum, name_key(text)))

    known = {letters(other): other for other in tree.names[1:] if _digits(other) == _digits(name)}
    if near := get_close_matches(letters(name), known, 1, MISSPELT):
        raise ValueError(
            f"{place}: {name!r} is not in the tree, and is much like {known[near[0]]!r}. If it is a new class, "
            "write it with its parent (A > B), put its photos in a folder of that name, or give --tree."
        )


def _digits(text: str) -> str:
    return "".join(filter(str.isdigit, text))


def are_harder(classifier: Classifier, outlook: Outlook, changes: Changes, given: Photos) -> bool:
    """Whether it does clearly worse on new photos of its own classes than expected, as on suggestions or mistakes.

    Such a sample holds too few of the confident mistakes that break a promise.
    """
    origins, old = changes.origins, classifier.tree
    truth = torch.tensor([origins.get(target, ROOT) for target in given.targets.tolist()])
    if not (count := int((is_known := old.is_leaf[truth]).sum())):
        return False
    best = torch.cat([classifier.score(rows.float()).logits.argmax(-1) for rows in given.features[is_known].split(256)])
    expected = outlook.accuracy / 100
    chance = 2 * math.sqrt(expected * (1 - expected) * (1 / count + 1 / outlook.photos))
    return (old.leaves[best] == truth[is_known]).float().mean().item() < expected - max(chance, 0.05)


def describe_gain(tree: Tree, before: Outlook | None, held_out: HeldOut, earlier: int) -> str:
    """`earlier` photos come first. Those added are often the hard ones, which lowers the figure over all."""
    if not before:
        return Outlook.of(tree, held_out).describe()
    line = f"Expected accuracy: {_percent(before)} before, {_percent(Outlook.of(tree, held_out))} now"
    is_earlier = held_out.photos < earlier
    if is_earlier.any() and not is_earlier.all():
        # They take on the weight of their class's new photos, so that the classes count as they did.
        labels, weights = held_out.labels, held_out.weights
        scale = labels.bincount(weights) / labels.bincount(weights * is_earlier)
        reweighted = held_out._replace(weights=(weights * scale[labels]).where(is_earlier, 0))
        line += f"; {_percent(Outlook.of(tree, reweighted))} on the earlier photos alone"
    return line + "."


def _percent(outlook: Outlook) -> str:
    return f"{'at least ' * outlook.is_lower_bound}{outlook.accuracy:.1f}%"

"""A user's images without labels, for `fit` and `suggest`."""

import os
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from protect.classifier.guessing import MOST_UNLABELLED
from protect.classifier.inputs import pictures_in
from protect.classifier.photos import Photos
from protect.classifier.suggestion import Unlabelled
from protect.classifier.tower import Tower
from protect.console import say
from protect.encoders.image_files import Picture, name_of
from protect.encoders.pipeline import Batch, with_progress


def sample_unlabelled(images: Any, seed: int) -> list[Picture]:
    pictures = list(pictures_in(images, None))
    if not pictures:
        raise ValueError("There are no unlabelled images. Give some, or leave the option out.")
    if missing := next((path for path in pictures if isinstance(path, str) and not os.path.lexists(path)), None):
        raise FileNotFoundError(f"There is no folder or image at {missing}.")
    if len(pictures) <= MOST_UNLABELLED:
        return pictures
    say(f"Taking {MOST_UNLABELLED:,} of the {len(pictures):,} unlabelled images, at random")
    return random.Random(seed).sample(pictures, MOST_UNLABELLED)


def encode_unlabelled(tower: Tower, pictures: Sequence[Picture], labelled: Photos, batch_size: int) -> Tensor | None:
    if not pictures:
        return None
    batches = with_progress(tower.batches(pictures, batch_size), len(pictures))
    if not (parts := [part.features.half() for part in not_yet_labelled(batches, labelled.hashes)]):
        say("None of the unlabelled images is both readable and without a label, so they add nothing")
        return None
    say(f"Learning from {sum(map(len, parts)):,} unlabelled images too")
    return torch.cat(parts)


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

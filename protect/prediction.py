"""Answer for a stream of pictures, in bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from protect.datasets.own import walk_images
from protect.encoders.cache import batched
from protect.encoders.image_files import Picture, UnreadableImageError
from protect.encoders.pictures import Preprocessing, read_ahead
from protect.hierarchy.decoding import Decoder
from protect.hierarchy.tree import ROOT, Tree
from protect.trainers.inference import Scorer
from protect.trainers.method import Method

BATCH_SIZE, WORKERS = 32, 8
ROOT_LABEL = "anything"


@dataclass(frozen=True)
class Candidate:
    label: str
    path: list[str]  # the names from the top of the tree down to the label
    probability: float


@dataclass(frozen=True)
class Prediction(Candidate):
    image: str | None  # its file, if it came from one
    scoring: str  # "tree", or "name" where a label is outside the tree
    top: list[Candidate]  # the answer first, then the rest by probability


@dataclass(frozen=True)
class Question:
    """A set of labels, and how a batch of a method's inputs is ranked over them."""

    scoring: str
    rank: Callable[[Tensor, int], list[list[Candidate]]]


def by_tree(tree: Tree, leaves: Scorer, decoder: Decoder) -> Question:
    def candidate(node: int, probability: float) -> Candidate:
        return Candidate(ROOT_LABEL if node == ROOT else tree.names[node], tree.path(node), probability)

    def rank(inputs: Tensor, top: int) -> list[list[Candidate]]:
        return [[candidate(*entry) for entry in ranking] for ranking in decoder(leaves(inputs), top)]

    return Question("tree", rank)


def by_name(paths: Sequence[list[str]], names: Scorer) -> Question:
    def rank(inputs: Tensor, top: int) -> list[list[Candidate]]:
        probabilities, order = names(inputs).softmax(-1).sort(dim=-1, descending=True, stable=True)
        rows = zip(order[:, :top].tolist(), probabilities[:, :top].tolist(), strict=True)
        return [[Candidate(paths[i][-1], paths[i], p) for i, p in zip(*row, strict=True)] for row in rows]

    return Question("name", rank)


def pictures_in(images: Any, preprocessing: Preprocessing) -> Iterator[Picture]:
    """Files, folders, PIL images, tensors and arrays, alone or in any iterable, as single pictures."""
    if isinstance(images, str | os.PathLike):
        path = os.fspath(images)
        found = walk_images(path) if os.path.isdir(path) else iter([path])
        if (first := next(found, None)) is None:
            raise ValueError(f"There are no images in {path}.")
        yield first
        yield from found
    elif isinstance(images, Image.Image):
        yield images
    elif isinstance(images, Tensor | np.ndarray) and images.ndim != 4:
        yield _from_array(images, preprocessing)
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for item in images:
            yield from pictures_in(item, preprocessing)
    else:
        raise TypeError(f"An image is a path, a PIL image, a tensor or an array, not {type(images).__name__}.")


def _from_array(array: Tensor | np.ndarray, preprocessing: Preprocessing) -> Image.Image:
    """Bytes, floats from 0 to 1, or floats already normalised for the backbone."""
    pixels = array.detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(array.copy())
    pixels = pixels[..., None] if pixels.dim() == 2 else pixels
    if pixels.dim() == 3 and len(pixels) in (1, 3, 4) and pixels.shape[-1] > 4:
        pixels = pixels.permute(1, 2, 0)
    if pixels.dim() != 3 or pixels.shape[-1] not in (1, 3, 4):
        raise ValueError(f"An image is [channel, height, width] or [height, width, channel], not {list(array.shape)}.")
    if pixels.is_floating_point():
        pixels = pixels.float()
        if (pixels.min() < 0 or pixels.max() > 1) and pixels.shape == (*preprocessing.size, 3):
            pixels = pixels * torch.tensor(preprocessing.std) + torch.tensor(preprocessing.mean)
        pixels = (pixels * 255).round()
    if not ((pixels >= 0) & (pixels <= 255)).all():
        raise ValueError("An image holds bytes, floats from 0 to 1, or floats preprocessed for this backbone.")
    return Image.fromarray(pixels.to(torch.uint8).squeeze(-1).numpy())


def answer(method: Method, question: Question, images: Any, top: int) -> Iterator[Prediction | UnreadableImageError]:
    """In order, with an error in the place of each image that cannot be read."""
    preprocessing = method.backbone.preprocessing

    def read(picture: Picture) -> tuple[str | None, np.ndarray | UnreadableImageError]:
        name = getattr(picture, "filename", None) or None if isinstance(picture, Image.Image) else str(picture)
        try:
            return name, preprocessing.pixels(picture)
        except UnreadableImageError as error:
            return name, error

    for batch in batched(read_ahead(read, pictures_in(images, preprocessing), WORKERS), BATCH_SIZE):
        rankings = []
        if readable := [pixels for _, pixels in batch if isinstance(pixels, np.ndarray)]:
            with torch.no_grad():
                inputs = preprocessing.normalize(readable, method.backbone.device)
                rankings = question.rank(inputs if method.prompts_images else method.frozen_features(inputs), top)
        remaining = iter(rankings)
        for name, pixels in batch:
            if isinstance(pixels, UnreadableImageError):
                yield pixels
            else:
                ranking = next(remaining)
                yield Prediction(**vars(ranking[0]), image=name, scoring=question.scoring, top=ranking)

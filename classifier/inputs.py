"""Pictures in all the forms in which a caller may hold them."""

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from protect.datasets.own import walk_images
from protect.encoders.image_files import Picture, read_bytes
from protect.encoders.pictures import Preprocessing


def pictures_in(images: Any, preprocessing: Preprocessing) -> Iterator[Picture]:
    """Files, folders, bytes, PIL images, tensors and arrays, alone or in any iterable, as single pictures.

    An empty folder is named, and is an error only if there is nothing else.
    """
    empty: list[str] = []
    found = False
    for picture in _walk(images, preprocessing, empty):
        found = True
        yield picture
    if empty and not found:
        raise ValueError(f"There are no images in {', '.join(empty)}.")
    for folder in empty:
        print(f"There are no images in {folder}.", file=sys.stderr)


def _walk(images: Any, preprocessing: Preprocessing, empty: list[str]) -> Iterator[Picture]:
    if isinstance(images, str | os.PathLike):
        path = os.fspath(images)
        found = walk_images(path) if os.path.isdir(path) else iter([path])
        if (first := next(found, None)) is None:
            empty.append(path)
        else:
            yield from chain([first], found)
    elif isinstance(images, Image.Image | bytes):
        yield images
    elif hasattr(images, "read"):
        yield read_bytes(images)  # now, since its owner may close it once the next is asked for
    elif isinstance(images, Tensor | np.ndarray) and images.ndim in (2, 3):
        yield _from_array(images, preprocessing)
    elif isinstance(images, Iterable):
        for item in images:
            yield from _walk(item, preprocessing, empty)
    else:
        raise TypeError(
            f"An image is a path, bytes, an open file, a PIL image, a tensor or an array, not {type(images).__name__}."
        )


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

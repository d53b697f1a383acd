"""Pictures in all the forms in which a caller may hold them."""

import os
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from protect.classifier.tables import Cell, table_of
from protect.datasets.own import walk_images
from protect.encoders.image_files import Picture, read_bytes
from protect.encoders.pictures import Preprocessing

FORMS = "An image is a path, bytes, an open file, a PIL image, a tensor or an array"


def pictures_in(images: Any, preprocessing: Preprocessing | None) -> Iterator[Picture]:
    """Files, folders, bytes, PIL images, tensors and arrays, alone, in any iterable or in a table, as single pictures.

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


def _walk(images: Any, preprocessing: Preprocessing | None, empty: list[str]) -> Iterator[Picture]:
    if isinstance(images, str | os.PathLike):
        path = os.fspath(images)
        found = walk_images(path) if os.path.isdir(path) else iter([path])
        if (first := next(found, None)) is None:
            empty.append(path)
        else:
            yield from chain([first], found)
    elif table_of(images):
        yield from _walk(samples_in(images), preprocessing, empty)
    elif (picture := _held_picture(images, preprocessing)) is not None:
        yield picture
    elif isinstance(images, Iterable):
        for item in images:
            yield from _walk(item, preprocessing, empty)
    else:
        raise TypeError(f"{FORMS}, not {type(images).__name__}.")


def samples_in(images: Any) -> list[Any]:
    """An image for each row of a table, a column or a sequence."""
    if table := table_of(images):
        return list(table.images(table.image_column()))
    is_column = isinstance(images, np.ndarray) and images.shape[1:] == (1,)
    return list(images[:, 0] if is_column else images)


def one_picture(image: Any, place: str) -> Picture:
    """An image in memory. `place` names it in errors."""
    try:
        picture = _held_picture(image, None)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
    if picture is None:
        raise TypeError(f"{place}: {FORMS}, not {type(image).__name__}.")
    return cast(Picture, Cell(f"<{place}>", lambda: picture)) if isinstance(picture, bytes) else picture


def _held_picture(image: Any, preprocessing: Preprocessing | None) -> Picture | None:
    if isinstance(image, Image.Image | bytes | Cell):
        return cast(Picture, image)
    if hasattr(image, "read"):
        return read_bytes(image)  # now, since its owner may close it once the next is asked for
    has_pixels = isinstance(image, Tensor) or (isinstance(image, np.ndarray) and image.dtype.kind in "biuf")
    return _from_array(image, preprocessing) if has_pixels and image.ndim in (2, 3) else None


def _from_array(array: Tensor | np.ndarray, preprocessing: Preprocessing | None) -> Image.Image:
    """Bytes, floats from 0 to 1, or floats already normalised by `preprocessing`."""
    pixels = array.detach().cpu() if isinstance(array, Tensor) else torch.from_numpy(array.copy())
    pixels = pixels[..., None] if pixels.dim() == 2 else pixels
    if pixels.dim() == 3 and len(pixels) in (1, 3, 4) and pixels.shape[-1] > 4:
        pixels = pixels.permute(1, 2, 0)
    if pixels.dim() != 3 or pixels.shape[-1] not in (1, 3, 4):
        raise ValueError(f"An image is [channel, height, width] or [height, width, channel], not {list(array.shape)}.")
    if pixels.is_floating_point():
        pixels = pixels.float()
        if preprocessing and (pixels.min() < 0 or pixels.max() > 1) and pixels.shape == (*preprocessing.size, 3):
            pixels = pixels * torch.tensor(preprocessing.std) + torch.tensor(preprocessing.mean)
        pixels = (pixels * 255).round()
    if not ((pixels >= 0) & (pixels <= 255)).all():
        normalised = ", or floats preprocessed for this backbone" if preprocessing else ""
        raise ValueError(f"An image holds bytes, floats from 0 to 1{normalised}.")
    return Image.fromarray(pixels.to(torch.uint8).squeeze(-1).numpy())

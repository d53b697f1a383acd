"""Bring pictures to the tower's input."""

import math
import os
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from numbers import Real
from typing import TypeVar

import numpy as np
import torch
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torch import Tensor

from protect.encoders.image_files import Picture, open_picture

Item = TypeVar("Item")
Result = TypeVar("Result")

CROP_ASPECT_RATIOS = (3 / 4, 4 / 3)
INTERPOLATIONS, RESIZE_MODES = ("bicubic", "bilinear"), ("shortest", "longest", "squash")


@dataclass(frozen=True)
class Augmentation:
    crop_area: tuple[float, float] | None = None
    flip: bool = False


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str
    resize_mode: str
    fill_color: int

    def __post_init__(self) -> None:
        def is_a_colour(values: object) -> bool:
            return isinstance(values, tuple) and len(values) == 3 and all(isinstance(x, Real) for x in values)

        if not (is_a_colour(self.mean) and is_a_colour(self.std) and min(self.std) > 0):
            raise ValueError(
                f"The pixel mean and std are three numbers each, the std above 0, not {self.mean} and {self.std}."
            )
        if self.interpolation not in INTERPOLATIONS or self.resize_mode not in RESIZE_MODES:
            raise ValueError(f"Images cannot be resized by {self.interpolation!r} and {self.resize_mode!r}.")

    @cached_property
    def _geometry(self) -> list[Callable[[Image.Image], Image.Image]]:
        # Its last two steps make the tensor and normalise it, which `normalize` does a batch at a time.
        return image_transform_v2(PreprocessCfg(**asdict(self)), is_train=False).transforms[:-2]

    def pixels(self, source: Picture, content: bytes | None = None) -> np.ndarray:
        """The test view, as [height, width, 3] bytes."""
        image = open_picture(source, 2 * max(self.size), content)
        for step in self._geometry:
            image = step(image)
        return np.asarray(image)

    def augmented_pixels(self, source: Picture, augmentation: Augmentation, seed: str) -> np.ndarray:
        """A training view that depends on `seed` alone, whichever thread makes it."""
        generator = random.Random(seed)
        if augmentation.crop_area:
            image = open_picture(source)
            image = image.crop(_random_box(image.size, augmentation.crop_area, generator))
            pixels = np.asarray(image.resize(self.size[::-1], Image.Resampling[self.interpolation.upper()]))
        else:
            pixels = self.pixels(source)
        return pixels[:, ::-1] if augmentation.flip and generator.random() < 0.5 else pixels

    def normalize(self, pixels: Sequence[np.ndarray], device: torch.device) -> Tensor:
        batch = torch.from_numpy(np.stack(pixels))
        batch = batch.pin_memory() if device.type == "cuda" else batch
        images = batch.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous().float()
        mean, std = torch.tensor([self.mean, self.std]).to(device, non_blocking=True)[..., None, None]
        return images.div_(255).sub_(mean).div_(std)


def _random_box(
    size: tuple[int, int], area: tuple[float, float], generator: random.Random
) -> tuple[int, int, int, int]:
    """The distribution of torchvision's RandomResizedCrop, which can only draw from the global generator."""
    width, height = size
    low, high = CROP_ASPECT_RATIOS
    for _ in range(10):
        pixels = width * height * generator.uniform(*area)
        ratio = math.exp(generator.uniform(math.log(low), math.log(high)))
        across, down = round(math.sqrt(pixels * ratio)), round(math.sqrt(pixels / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = generator.randint(0, width - across), generator.randint(0, height - down)
            break
    else:
        across, down = min(width, round(height * high)), min(height, round(width / low))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def read_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], workers: int, ahead: int = 64
) -> Iterator[Result]:
    """`map` on threads (Pillow releases the interpreter's lock), holding at most `ahead` results."""
    if workers == 0:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(min(workers, os.cpu_count() or 1))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

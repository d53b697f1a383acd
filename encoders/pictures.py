"""Bring pictures to the tower's input."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from protect.encoders.image_files import Picture, open_picture
from protect.encoders.small_copies import open_for_crops

if TYPE_CHECKING:
    import torch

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

    def pixels(self, source: Picture, content: bytes | None = None) -> np.ndarray:
        """The test view, as [height, width, 3] bytes: exactly that of open_clip's transforms."""
        image = open_picture(source, 2 * max(self.size), content)
        image = image.resize(self._resized(*image.size), Image.Resampling[self.interpolation.upper()])
        (height, width), canvas = self.size, Image.new("RGB", self.size[::-1], (self.fill_color,) * 3)
        margins = width - image.width, height - image.height
        left, top = (margin // 2 if margin > 0 else round(margin / 2) for margin in margins)
        canvas.paste(image, (left, top))
        return np.asarray(canvas)

    def _resized(self, across: int, down: int) -> tuple[int, int]:
        height, width = self.size
        if self.resize_mode == "squash":
            return width, height
        if self.resize_mode == "shortest" and height == width:  # torchvision rounds down
            return width * across // min(across, down), height * down // min(across, down)
        ratio = (min if self.resize_mode == "shortest" else max)(across / width, down / height)
        return max(1, round(across / ratio)), max(1, round(down / ratio))

    def augmented_pixels(
        self, source: Picture, augmentation: Augmentation, seed: str, content: bytes | None = None
    ) -> np.ndarray:
        """A training view that depends on `seed` alone, whichever thread makes it."""
        generator = random.Random(seed)
        if augmentation.crop_area:
            # Decoded just large enough that the smallest crop is not enlarged.
            smallest_side = math.sqrt(augmentation.crop_area[0] * CROP_ASPECT_RATIOS[0])
            image = open_for_crops(source, math.ceil(max(self.size) / smallest_side), content)
            image = image.crop(_random_box(image.size, augmentation.crop_area, generator))
            pixels = np.asarray(image.resize(self.size[::-1], Image.Resampling[self.interpolation.upper()]))
        else:
            pixels = self.pixels(source, content)
        return pixels[:, ::-1] if augmentation.flip and generator.random() < 0.5 else pixels

    def normalize(self, pixels: Sequence[np.ndarray], device: "torch.device") -> "torch.Tensor":
        import torch  # which a process that only decodes does without

        batch = torch.from_numpy(np.stack(pixels))
        batch = batch.pin_memory() if device.type == "cuda" else batch
        images = batch.to(device, non_blocking=True).permute(0, 3, 1, 2).contiguous().float()
        mean, std = torch.tensor([self.mean, self.std], dtype=torch.float32).to(device, non_blocking=True)[
            ..., None, None
        ]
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

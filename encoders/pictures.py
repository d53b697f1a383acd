"""Read pictures as people have them, and bring them to the tower's input."""

import io
import math
import os
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import ExifTags, Image
from torch import Tensor

Picture = str | os.PathLike[str] | Image.Image
Item = TypeVar("Item")
Result = TypeVar("Result")

# Resizing by the short side makes a sliver enormous. Pillow itself refuses more than 179 megapixels.
MAX_ASPECT_RATIO = 100
CROP_ASPECT_RATIOS = (3 / 4, 4 / 3)
INTERPOLATIONS, RESIZE_MODES = ("bicubic", "bilinear"), ("shortest", "longest", "squash")
# By EXIF orientation. Pillow's `exif_transpose` also rewrites the metadata, which fails on a camera's odd tag.
TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LOADING = threading.Lock()


class UnreadableImageError(ValueError):
    def __init__(self, source: object, cause: Exception) -> None:
        reason = "it is in no known image format" if isinstance(cause, Image.UnidentifiedImageError) else cause
        super().__init__(f"Cannot read the image {source}: {getattr(cause, 'strerror', None) or reason}")


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UnreadableImageError(path, error) from error


def open_picture(source: Picture, enough: int | None = None, content: bytes | None = None) -> Image.Image:
    """An upright RGB image. A JPEG is decoded at a reduced scale while both sides stay at least `enough`."""
    try:
        if isinstance(source, Image.Image):
            # Pillow's lazy loading is not thread-safe, and one image may be in a list twice.
            with _LOADING:
                return _upright_rgb(source)
        image = Image.open(io.BytesIO(read_bytes(source) if content is None else content))
        if enough:
            image.draft(None, (enough, enough))
        return _upright_rgb(image)
    except UnreadableImageError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        raise UnreadableImageError(source, error) from error


def _upright_rgb(image: Image.Image) -> Image.Image:
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"one side is more than {MAX_ASPECT_RATIO} times the other")
    image.load()  # which turns a TIFF by itself, and removes its tag
    turn = TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return _to_rgb(image if turn is None else image.transpose(turn))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips at 255, which turns a 16-bit picture white.
        pixels = np.asarray(image, dtype=np.float32)
        white = 65535 if image.mode != "F" else next((top for top in (1, 255) if pixels.max() <= top), 65535)
        image = Image.fromarray((pixels * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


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

"""From files to features on a GPU, against open_clip behind PyTorch's DataLoader."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import open_clip
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.measure import seconds, write_photos
from protect.encoders.backbone import Backbone
from protect.encoders.pipeline import Pipeline

SIZE, DISTINCT, BATCH = (500, 375), 100, 100  # ImageNet's usual size, and the recipes' test batch


class _Files(Dataset[Tensor]):
    def __init__(self, files: Sequence[Path], transform: Callable[[Image.Image], Tensor]) -> None:
        self.files, self.transform = files, transform

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(Image.open(self.files[index]))


@contextmanager
def made_up_files(count: int) -> Iterator[list[Path]]:
    """Bytes after each JPEG's end keep the cache from knowing its copies."""
    with TemporaryDirectory() as folder:
        write_photos(Path(folder), min(count, DISTINCT), SIZE)
        contents = [path.read_bytes() for path in Path(folder).rglob("*.jpg")]
        files = [Path(folder, f"{index}.jpg") for index in range(count)]
        for index, file in enumerate(files):
            file.write_bytes(contents[index % len(contents)] + file.name.encode())
        yield files


@torch.no_grad()
def race(backbone: Backbone, files: Sequence[Path], workers: int) -> tuple[str, Tensor, Tensor]:
    """The figures, and both sides' features.

    The DataLoader's time includes starting its workers. Ours includes filling the cache, and starting the helpers that
    no earlier stream has left.
    """
    clip, _, transform = open_clip.create_model_and_transforms(f"local-dir:{backbone.name}")
    clip, on_gpu = clip.eval().to(backbone.device, backbone.dtype), backbone.device.type == "cuda"
    loader = DataLoader(_Files(files, transform), BATCH, num_workers=workers, pin_memory=on_gpu)
    pipeline = Pipeline(backbone.preprocessing, backbone.device, backbone.image, workers=workers)

    def plain(images: Tensor) -> Tensor:
        return clip.encode_image(images.to(backbone.device, non_blocking=True).to(backbone.dtype), normalize=True)

    plain(next(Pipeline(backbone.preprocessing, backbone.device).rows(files[:BATCH], BATCH)))
    list(pipeline.rows(files[:BATCH], BATCH))
    caching = replace(pipeline, cache=backbone.cache("race", workers))
    ours: list[Tensor] = []
    theirs: list[Tensor] = []
    new, cached, baseline = (
        len(files) / seconds(work, 1, 0)
        for work in (
            lambda: ours.extend(caching.rows(files, BATCH, quiet=True)),
            lambda: list(caching.rows(files, BATCH, quiet=True)),
            lambda: theirs.extend(map(plain, loader)),
        )
    )
    figures = f"{new:,.0f} a second, {cached:,.0f} from the cache; DataLoader {baseline:,.0f}, {new / baseline:.2f}×"
    return figures, torch.cat(ours), torch.cat(theirs).float()

"""How long `best` will take, from how long this machine takes over a few blank pictures."""

import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from protect.classifier.tower import Tower
from protect.encoders.backbone import Backbone

PICTURES_ON_CPU, PICTURES_ON_GPU = 4, 16
STEP_COST = 2  # of training on a view, in encodings


def describe_wait(tower: Tower, photos: int, views: int) -> str:
    """Each photo passes through the frozen towers and the adapted one. The cache may hold some already."""
    adapted = _seconds_a_picture(tower.backbones[0], tower.backbones[0].vit)
    frozen = sum(_seconds_a_picture(part, part.preset_image) for part in tower.backbones)
    minutes = math.ceil((photos * (frozen + adapted) + views * STEP_COST * adapted) / 60)
    return f"This will take up to about {minutes:,} minute{'s' * (minutes > 1)}"


@torch.no_grad()
def _seconds_a_picture(backbone: Backbone, encode: Callable[[Tensor], Tensor]) -> float:
    count = PICTURES_ON_CPU if backbone.device.type == "cpu" else PICTURES_ON_GPU
    blank = torch.zeros(count, 3, *backbone.preprocessing.size, device=backbone.device)
    encode(blank).cpu()  # the first call also prepares the weights
    started = time.perf_counter()
    encode(blank).cpu()
    return (time.perf_counter() - started) / count

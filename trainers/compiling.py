"""Fuse the small operations of the towers' blocks, for a run on a GPU that is long enough to repay the wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from protect.console import say
from protect.encoders.backbone import Backbone
from protect.encoders.block import Block


@cache
def _compiled_forward(device: torch.device) -> Callable[..., Any] | None:
    """Compiling needs Triton, a C compiler and a card that Triton knows, so it is tried once before it is trusted."""
    try:
        torch.compile(lambda x: x + 1)(torch.ones(2, device=device))
    except RuntimeError as error:
        say(f"Going on without compiling the step: {str(error).strip().splitlines()[0]}")
        return None
    return torch.compile(Block.forward, dynamic=False)


@contextmanager
def compiled_blocks(backbone: Backbone) -> Iterator[None]:
    """Only around a step, since each other shape that passed through them would be compiled too."""
    from torch._functorch import config

    if not (forward := _compiled_forward(backbone.device)):
        yield
        return
    blocks = [part for tower in backbone.towers_in_use for part in tower.modules() if isinstance(part, Block)]
    for block in blocks:
        vars(block)["forward"] = partial(forward, block)
    try:
        with config.patch(donated_buffer=False):  # ProGrad passes backward twice
            yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)

"""Checkpoints written by Dassl and by ProTeCt's release, read through an allow-list."""

import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from protect.datasets.pickles import Record

# Dassl pickles its live scheduler, and through it the optimiser. Only inert stand-ins are built.
STAND_INS: list[Any] = [
    *((Record, f"torch.optim.lr_scheduler.{name}") for name in ("CosineAnnealingLR", "StepLR", "MultiStepLR")),
    *((Record, f"torch.optim.{name.lower()}.{name}") for name in ("SGD", "Adam", "AdamW")),
    (lambda *_: {}, "collections.defaultdict"),
    (dict, "builtins.dict"),
]
NOT_LEARNED = re.compile(r"token_prefix|token_suffix|ZS_image_encoder\.")


def find_checkpoint(folder: Path, epoch: int | None) -> Path:
    """As upstream: the epoch asked for, else the one saved as the best; and else the last."""
    if folder.is_file():
        return folder
    if epoch is not None:
        patterns = [f"model.pth.tar-{epoch}"]
    else:
        patterns = ["model-best.pth.tar", "model.pth.tar-*", "best.pth", "last.pth"]
    for pattern in patterns:
        found = [*folder.glob(pattern)] or [*folder.glob(f"*/{pattern}")]
        if len({path.parent for path in found}) > 1:
            raise ValueError(f"{folder} holds checkpoints in several folders. Name one of them.")
        if found:
            return max(found, key=lambda path: (len(path.name), path.name))
    raise FileNotFoundError(f"There is no model in {folder}: no model.json, and no {' or '.join(patterns)}.")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Its learned tensors, without the frozen towers that several methods save too."""
    try:
        with torch.serialization.safe_globals(STAND_INS):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, IndexError, KeyError) as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it refers to {refused[1]}, which is not on the allow-list" if refused else "it is not a checkpoint"
        raise ValueError(f"{path} was refused: {cause}.") from error
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise ValueError(f"{path} was refused: it holds no state dict.")
    return learned_part(state)


def learned_part(state: dict[str, Any]) -> dict[str, Any]:
    # A checkpoint of the prompt learner alone has neither name in its keys.
    state = {key: value for key, value in state.items() if "prompt_learner." in key or "VPT" in key} or state
    prefix = re.compile(r"^(module\.|model\.|prompt_learner\.)*")
    return {prefix.sub("", key): value for key, value in state.items() if not NOT_LEARNED.search(key)}

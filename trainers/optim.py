"""Dassl's optimisers and schedules, from `cfg.OPTIM`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from yacs.config import CfgNode

from protect.trainers.half_adam import HalfMomentAdam

SHORT_RUN = 50  # steps


def build_optimizer(model: nn.Module | Iterable[Any], optim: CfgNode) -> Optimizer:
    parameters = [p for p in model.parameters() if p.requires_grad] if isinstance(model, nn.Module) else model
    if optim.NAME == "sgd":
        return torch.optim.SGD(
            parameters, optim.LR, optim.MOMENTUM, optim.SGD_DAMPNING, optim.WEIGHT_DECAY, optim.SGD_NESTEROV
        )
    arguments = parameters, optim.LR, (optim.ADAM_BETA1, optim.ADAM_BETA2), optim.ADAM_EPS, optim.WEIGHT_DECAY
    if optim.NAME == "adamw":
        return torch.optim.AdamW(*arguments, fused=True)
    return HalfMomentAdam(*arguments) if optim.ADAM_FP16_MOMENT else torch.optim.Adam(*arguments, fused=True)


def learning_rate(optim: CfgNode, epoch: int) -> float:
    """A function of the epoch alone, so that a resumed run goes on where it was."""
    warmup = max(optim.WARMUP_EPOCH, 0)
    if epoch < warmup:
        if optim.WARMUP_TYPE == "constant":
            return optim.WARMUP_CONS_LR
        return optim.LR * epoch / warmup if epoch else optim.WARMUP_MIN_LR
    elapsed = epoch - warmup if optim.WARMUP_RECOUNT else epoch
    if optim.LR_SCHEDULER == "cosine":
        return optim.LR * (1 + math.cos(math.pi * elapsed / max(optim.MAX_EPOCH, 1))) / 2
    if optim.LR_SCHEDULER == "multi_step":
        return optim.LR * optim.GAMMA ** sum(elapsed >= milestone for milestone in optim.STEPSIZE)
    period = optim.STEPSIZE[-1] if optim.STEPSIZE[-1] > 0 else max(optim.MAX_EPOCH, 1)
    return optim.LR * optim.GAMMA ** (elapsed // period)


def one_cycle(step: int, steps: int) -> float:
    """A cosine over the whole run, under a ramp over its first tenth.

    A long run peaks lower, so that it strays no further from the pretrained weights than a short one.
    """
    peak = math.sqrt(SHORT_RUN / max(steps, SHORT_RUN))
    return peak * min(1, (step + 1) / (steps / 10 + 1)) * (1 + math.cos(math.pi * step / max(steps, 1))) / 2


def build_lr_scheduler(optimizer: Optimizer, optim: CfgNode, updates_an_epoch: int = 1) -> LRScheduler:
    if optim.LR_SCHEDULER == "one_cycle":
        return LambdaLR(optimizer, lambda step: one_cycle(step, optim.MAX_EPOCH * updates_an_epoch))
    return LambdaLR(optimizer, lambda epoch: learning_rate(optim, epoch) / optim.LR)

"""A trainer's registered models, optimisers and schedulers, as one thing to save and restore."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from protect.classifier.saved_model import assign_tensors, learned_tensors


class TrainingState:
    def __init__(self) -> None:
        self.models = nn.ModuleDict()
        self.optimizers: dict[str, Optimizer] = {}
        self.schedulers: dict[str, LRScheduler] = {}
        self.step = 0
        self.best: dict[str, Any] | None = None  # the accuracy, epoch and tensors of the best model on validation

    def tensors(self) -> dict[str, Tensor]:
        tensors = {key: tensor.clone() for key, tensor in learned_tensors(self.models).items()}
        if broken := [key for key, tensor in tensors.items() if not tensor.isfinite().all()]:
            raise FloatingPointError(f"{broken[0]} is no longer finite, so no model was saved. Try a lower OPTIM.LR.")
        return tensors

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "best": self.best,
            "tensors": self.tensors(),
            "buffers": dict(self.models.named_buffers()),
            "optimizers": {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "schedulers": {name: scheduler.state_dict() for name, scheduler in self.schedulers.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.best = state["step"], state["best"]
        assign_tensors(self.models, state["tensors"], "The checkpoint")
        for name, buffer in self.models.named_buffers():
            buffer.copy_(state["buffers"][name])
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])
        for name, scheduler in self.schedulers.items():
            scheduler.load_state_dict(state["schedulers"][name])


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so that a step can end and be saved. A second one interrupts at once."""
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return

    def on_interrupt(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    previous = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield requested
    finally:
        signal.signal(signal.SIGINT, previous)

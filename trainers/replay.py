"""Record a step as a CUDA graph and replay it, which saves launching each of its kernels from Python."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: Tensors
    measured: Tensors
    gradients: list[Tensor | None]


class ReplayedStep:
    """`step` sets the parameters' gradients and returns scalars. Its Python runs only to rehearse and to record.

    Random draws follow the device's generator, as they would without a recording.
    """

    def __init__(self, step: Callable[[Tensors], Tensors], parameters: Sequence[Tensor]) -> None:
        self._step, self._parameters = step, parameters
        self._stream = torch.cuda.Stream(parameters[0].device)
        self._rehearsed: set[Hashable] = set()
        self._recordings: dict[Hashable, _Recording] = {}

    def __call__(self, batch: Tensors) -> Tensors:
        shapes = tuple(tensor.shape for tensor in batch.values())
        with torch.cuda.device(self._stream.device):
            if shapes not in self._rehearsed:
                self._rehearsed.add(shapes)
                return self._rehearse(batch)
            if shapes not in self._recordings:
                self._recordings[shapes] = self._record(batch)
            return self._replay(self._recordings[shapes], batch)

    def _rehearse(self, batch: Tensors) -> Tensors:
        """A plain step, which prepares the names and whatever else cannot be recorded."""
        self._recordings.clear()  # their memory would otherwise be held beside this step's
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            measured = self._step(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return measured

    def _record(self, batch: Tensors) -> _Recording:
        graph, own = torch.cuda.CUDAGraph(), {name: tensor.clone() for name, tensor in batch.items()}
        # One pool serves them all, since a step's results are used before the next begins.
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            measured = self._step(own)
        return _Recording(graph, own, measured, [parameter.grad for parameter in self._parameters])

    def _replay(self, recording: _Recording, batch: Tensors) -> Tensors:
        for name, tensor in batch.items():
            recording.batch[name].copy_(tensor)
        recording.graph.replay()
        for parameter, gradient in zip(self._parameters, recording.gradients, strict=True):
            parameter.grad = gradient
        copies = torch.stack(list(recording.measured.values()))  # the log reads them many steps later
        return dict(zip(recording.measured, copies, strict=True))

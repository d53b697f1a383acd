"""One training step of any native method: one logit matrix, every loss a reduction of it, and the gradients."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from protect import distributed
from protect.encoders.prepared import Prepared
from protect.trainers.method import Method, Step
from protect.trainers.objectives import CrossEntropy

# On a GPU, finding out which names a step needs costs a wait that encoding this many does not.
STATIC_NAMES_ON_GPU = 4096


class Columns(NamedTuple):
    """The nodes that a step scores, the leaves first."""

    nodes: Tensor
    names: Prepared[str]  # of this process's share of them


class TrainingStep:
    def __init__(self, method: Method, objective: CrossEntropy) -> None:
        self.method, self.objective, self.tree = method, objective, objective.tree
        self.parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
        self.names = [self.tree.texts[node] for node in objective.nodes]
        self.every_column = _columns(torch.tensor(objective.nodes, device=self.tree.leaves.device), self.names)

    def __call__(
        self, inputs: Tensor, labels: Tensor, targets: Tensor, frozen_features: Callable[[], Tensor]
    ) -> dict[str, Tensor]:
        """Set the parameters' gradients and return the measurements, without waiting for the device.

        `inputs` are this process's share of the batch; the other arguments cover all of it.
        """
        cuts = self.objective.draw_cuts(targets)
        columns = self._select(targets, cuts)
        return self.backward(*self.forward(inputs, labels, targets, cuts, cache(frozen_features), columns))

    def forward(
        self,
        inputs: Tensor,
        labels: Tensor,
        targets: Tensor,
        cuts: Tensor,
        frozen_features: Callable[[], Tensor],
        columns: Columns | None = None,
    ) -> tuple[dict[str, Tensor], Step]:
        """The measurements, the loss among them, and what the method's `gradients` may read.

        Without `columns`, its first call prepares every name. From then on it is tensor operations of fixed shapes
        alone, which `torch.compile` or a CUDA graph can capture.
        """
        method, tree = self.method, self.tree
        nodes, names = self.every_column if columns is None else columns
        image_features = distributed.join(method.encode_images(inputs), len(targets))
        text_features = method.encode_names(names)
        named_logits = distributed.join(method.logits(image_features, text_features).T, len(nodes)).T
        logits = named_logits.new_zeros(len(targets), len(tree)).index_copy(1, nodes, named_logits)

        if method.reads_every_leaf and isinstance(text_features, Tensor):
            text_features = distributed.join(text_features, len(nodes))
        leaves = slice(len(tree.leaf_nodes))
        step = Step(labels, image_features, text_features[leaves], named_logits[:, leaves], frozen_features)
        terms = self.objective.terms(logits, targets, cuts) | method.terms(step)
        loss = torch.stack([term.weight * term.value for term in terms.values()]).sum()

        answers = logits.detach().masked_fill(~cuts, -torch.inf).argmax(-1)
        measured = {"loss": loss, "acc": 100 * tree.contains(answers, targets).float().mean()}
        return measured | ({name: term.value for name, term in terms.items()} if len(terms) > 1 else {}), step

    def backward(self, measured: dict[str, Tensor], step: Step) -> dict[str, Tensor]:
        gradients = self.method.gradients(measured["loss"], step, self._gradients_of)
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()
        return {name: value.detach() for name, value in measured.items()}

    @property
    def scores_every_name(self) -> bool:
        """Whatever the batch and the cut, so that its shapes are fixed."""
        nodes = self.every_column.nodes
        return len(nodes) == len(self.tree.leaf_nodes) or (not nodes.is_cpu and len(nodes) <= STATIC_NAMES_ON_GPU)

    def _select(self, targets: Tensor, cuts: Tensor) -> Columns:
        if self.scores_every_name:
            return self.every_column
        nodes, needed = self.every_column.nodes, self.objective.needed(targets, cuts)
        if self.method.reads_every_leaf:
            needed = needed | self.tree.is_leaf
        (chosen,) = needed[nodes].nonzero(as_tuple=True)
        return _columns(nodes[chosen], [self.names[index] for index in chosen.tolist()])

    def _gradients_of(self, loss: Tensor) -> list[Tensor]:
        may_ask_again = self.method.adjusts_gradients
        gradients = torch.autograd.grad(loss, self.parameters, retain_graph=may_ask_again, materialize_grads=True)
        return distributed.average(gradients)


def _columns(nodes: Tensor, names: list[str]) -> Columns:
    return Columns(nodes, Prepared(names[distributed.share(len(names))]))

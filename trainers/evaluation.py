"""Measure a native method on a tree in one pass over the images, with zero-shot CLIP beside it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from protect import distributed
from protect.hierarchy.metrics import Evaluation, Outcomes, baseline_stride, judge
from protect.hierarchy.tree import Tree
from protect.trainers.inference import NodeScorer, stream_inputs
from protect.trainers.method import Method


@dataclass(frozen=True)
class Evaluator:
    tree: Tree
    cuts: Tensor
    batch_size: int = 64
    workers: int = 4

    def evaluate(
        self,
        method: Method,
        paths: Sequence[str],
        targets: Tensor,
        zero_shot: Method | None = None,
    ) -> Evaluation:
        baseline, stride = None, 1
        if zero_shot and not method.prompts_images:
            tuned, baseline = self._judge([method, zero_shot], paths, targets)
        else:
            (tuned,) = self._judge([method], paths, targets)
            if zero_shot:
                stride = baseline_stride(len(paths))
                (baseline,) = self._judge([zero_shot], paths[::stride], targets[::stride])
        return Evaluation(self.tree, tuned, baseline, stride, method.scores_any_name)

    def _judge(
        self,
        methods: Sequence[Method],
        paths: Sequence[str],
        targets: Tensor,
    ) -> list[Outcomes]:
        """The first method's inputs serve them all."""
        own = distributed.share(len(paths))
        scorers = [NodeScorer(method, self.tree) for method in methods]
        parts: list[list[Outcomes]] = [[] for _ in methods]
        batches = stream_inputs(methods[0], paths[own], self.batch_size, self.workers)
        for inputs, batch_targets in zip(batches, targets[own].split(self.batch_size), strict=True):
            for scorer, outcomes in zip(scorers, parts, strict=True):
                logits = scorer(inputs)
                outcomes.append(judge(self.tree, logits, batch_targets, self.cuts))
        return [Outcomes.joined(distributed.join_objects(Outcomes.joined(part), len(paths))) for part in parts]

"""Score images with a native method, encoding its labels once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from protect import distributed
from protect.encoders.pipeline import Pipeline
from protect.hierarchy.tree import Tree
from protect.trainers.method import Method


class Scorer:
    """Maps a method's inputs to [image, name] logits."""

    @torch.no_grad()
    def __init__(self, method: Method, names: Sequence[str]) -> None:
        self.method = method
        # A repeated name is scored once, so that its copies tie exactly and the first wins.
        distinct = list(dict.fromkeys(names) if method.scores_any_name else names)
        column = {name: index for index, name in enumerate(distinct)}
        columns = [column[name] for name in names] if method.scores_any_name else range(len(names))
        self._columns = torch.tensor(columns, device=method.backbone.device)
        self._text_features = method.encode_names(distinct)

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> Tensor:
        return self.of_encoded(self.method.encode_images(inputs))

    @torch.no_grad()
    def of_encoded(self, image_features: Tensor) -> Tensor:
        return self.method.logits(image_features, self._text_features)[:, self._columns]


class NodeScorer:
    """Maps a method's inputs to [image, node] logits, which are -inf for nodes that it cannot name."""

    def __init__(self, method: Method, tree: Tree) -> None:
        nodes = list(range(1, len(tree))) if method.scores_any_name else tree.leaf_nodes
        self._scorer = Scorer(method, [tree.texts[node] for node in nodes])
        self._nodes, self._size = torch.tensor(nodes, device=method.backbone.device), len(tree)

    def __call__(self, inputs: Tensor) -> Tensor:
        logits = self._scorer(inputs)
        return logits.new_full((len(logits), self._size), -torch.inf).index_copy_(1, self._nodes, logits)


def stream_inputs(
    method: Method, paths: Sequence[str], batch_size: int, workers: int, frozen: bool = False
) -> Iterator[Tensor]:
    """What `encode_images` takes, a batch at a time; or with `frozen`, the frozen features in any case."""
    backbone, wants_pixels = method.backbone, method.prompts_images and not frozen
    pipeline = Pipeline(backbone.preprocessing, backbone.device) if wants_pixels else frozen_pipeline(method)
    return replace(pipeline, workers=workers).rows(paths, batch_size, quiet=not distributed.is_writer())


def frozen_pipeline(method: Method, views: object = None, cached: bool = True) -> Pipeline:
    """From pictures to the method's frozen features. `views` names the augmented ones of a run."""
    backbone, kind, cache = method.backbone, method.cache_kind, None
    if kind and cached:
        cache = backbone.cache(f"{kind}-views", repr(views)) if views else backbone.cache(kind)
    return Pipeline(backbone.preprocessing, backbone.device, method.frozen_features, cache)

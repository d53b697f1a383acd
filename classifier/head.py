"""The head: each node's logit is the product of its row and one vector from the picture."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from protect.classifier.familiarity import Evidence, Scores
from protect.classifier.kernel import Kernel, Standardizer
from protect.hierarchy.tree import Tree


class NameMap(NamedTuple):
    """From the unit text feature of a name without photos to its row."""

    scale: Tensor
    bias: Tensor  # [dim]
    offset: Tensor  # a row

    def __call__(self, text: Tensor) -> Tensor:
        own = torch.cat([self.scale * text, text @ self.bias[:, None]], dim=1)
        return self.offset + F.pad(own, (len(self.offset) - own.shape[1] - 1, 1))


@dataclass(frozen=True)
class Leaves:
    """The part of a head that scores the leaves. Cross-validation fits one for each fold.

    A picture's vector is its similarity to each landmark, its embedding, 1, and the log-sum-exp of the names' logits.
    """

    kernel: Kernel
    rows: Tensor  # [leaf, landmark + dim + 2]
    text: Tensor  # [leaf, dim]: the names alone give logits of `embeddings @ text.T`
    photos: Tensor  # [leaf], how many distinct ones each was fitted on
    embeddings: Tensor  # [landmark, dim]

    def vectors(self, similarities: Tensor, embeddings: Tensor) -> Tensor:
        normalizer = (embeddings @ self.text.T).logsumexp(-1, keepdim=True)
        return torch.cat([similarities, embeddings, torch.ones_like(normalizer), normalizer], dim=1)

    def score(self, points: Tensor, embeddings: Tensor, without: Tensor | None = None) -> Scores:
        """`without` names a leaf for each picture, for the evidence as it would be if that leaf were unknown."""
        return self.score_similar(self.kernel(points), embeddings, without)

    def score_similar(self, similarities: Tensor, embeddings: Tensor, without: Tensor | None) -> Scores:
        # With thousands of leaves, a CPU is faster by half this way round.
        logits = (self.rows @ self.vectors(similarities, embeddings).T).T

        def evidence(best: Tensor) -> Evidence:
            match = (self.rows[best, : similarities.shape[1]] * similarities).sum(-1)
            return Evidence(match, (self.text[best] * embeddings).sum(-1), nearest, self.photos[best])

        nearest = F.pad(embeddings @ self.embeddings.T, (1, 0), value=-1).amax(-1)
        return Scores.of(logits, evidence, without)


@dataclass(frozen=True)
class Head:
    standardizer: Standardizer
    leaves: Leaves
    inner_rows: Tensor  # of the inner nodes in order, the root first
    name_map: NameMap

    @property
    def dim(self) -> int:
        return self.leaves.text.shape[1]

    def score(self, features: Tensor, without: Tensor | None = None) -> Scores:
        return self.leaves.score(self.standardizer(features), features[:, : self.dim].float(), without)

    def vectors(self, features: Tensor) -> Tensor:
        return self.leaves.vectors(self.leaves.kernel(self.standardizer(features)), features[:, : self.dim].float())

    def node_rows(self, leaf_nodes: Tensor) -> Tensor:
        rows = torch.cat([self.leaves.rows, self.inner_rows])
        is_inner = torch.ones(len(rows), dtype=torch.bool).index_fill_(0, leaf_nodes, False)
        return rows[torch.cat([leaf_nodes, is_inner.nonzero()[:, 0]]).argsort()]

    def tensors(self) -> dict[str, Tensor]:
        own = vars(self.standardizer) | vars(self.leaves.kernel) | vars(self.leaves) | {"inner_rows": self.inner_rows}
        del own["kernel"]
        return own | {f"name_{key}": tensor for key, tensor in self.name_map._asdict().items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Head":
        def of(part: type) -> dict[str, Tensor]:
            return {field.name: tensors[field.name] for field in fields(part) if field.name != "kernel"}

        name_map = NameMap(*(tensors[f"name_{key}"] for key in NameMap._fields))
        leaves = Leaves(Kernel(**of(Kernel)), **of(Leaves))
        return cls(Standardizer(**of(Standardizer)), leaves, tensors["inner_rows"], name_map)


def zero_shot_head(tree: Tree, text: Tensor, logit_scale: float, size: int) -> Head:
    """A head without photos, over `size` features. `text` has a unit feature for every node."""
    dim, count = text.shape[1], len(tree.leaves)
    name_map = NameMap(torch.tensor(logit_scale), torch.zeros(dim), torch.zeros(dim + 2))
    kernel, rows = Kernel(torch.zeros(size, 0), torch.zeros(0), torch.zeros(0, size)), name_map(text)
    no_photos = torch.zeros(count), torch.zeros(0, dim)
    leaves = Leaves(kernel, rows[tree.leaves], logit_scale * text[tree.leaves], *no_photos)
    return Head(Standardizer(torch.zeros(size), torch.ones(size)), leaves, rows[~tree.is_leaf], name_map)

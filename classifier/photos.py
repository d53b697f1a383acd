"""What a model remembers of its photos, so that it can be refitted without them."""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from enum import IntEnum

import torch
from torch import Tensor

from protect.datasets.base import Datum
from protect.hierarchy.tree import Tree

LabelledBatch = tuple[list[Datum], list[bytes], Tensor]  # images, the hashes of their content, and their features


class Role(IntEnum):
    SHOT = 0  # fitted on, and cross-validated
    SEEN = 1  # fitted on, and never scored: a tower or a prompt was tuned on it, or other photos calibrate
    SPARE = 2  # only scored
    CHECK = 3  # only scored, and given by the user as photos like those to come


@dataclass(frozen=True)
class Photos:
    features: Tensor  # in fp16
    targets: Tensor  # nodes
    keys: Tensor  # [photo, 4], a hash of each file's content
    groups: Tensor  # a hash of the user's own group, or 0
    roles: Tensor
    paths: list[str]

    def __len__(self) -> int:
        return len(self.paths)

    @classmethod
    def encoded(cls, batches: Iterable[LabelledBatch], most: int, tree: Tree) -> "Photos":
        """As shots."""
        features, keys, items = torch.empty(0, 0), bytearray(), list[Datum]()
        for own, own_keys, rows in batches:
            features = features if items else torch.empty(most, rows.shape[1], dtype=torch.float16)
            features[len(items) :][: len(rows)] = rows
            keys += b"".join(own_keys)
            items += own
        return cls(
            features[: len(items)],
            torch.tensor([tree.leaf_nodes[item.label] if item.node is None else item.node for item in items]),
            torch.frombuffer(keys, dtype=torch.int64).view(len(items), -1).clone(),
            torch.tensor([zlib.crc32(item.group.encode(errors="replace")) for item in items]),
            torch.full([len(items)], Role.SHOT),
            [item.impath for item in items],
        )

    def _columns(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self) if field.name != "paths"}

    def where(self, mask: Tensor) -> "Photos":
        if mask.all():
            return self
        paths = [path for path, is_kept in zip(self.paths, mask.tolist(), strict=True) if is_kept]
        return Photos(**{name: column[mask] for name, column in self._columns().items()}, paths=paths)

    def __add__(self, other: "Photos | None") -> "Photos":
        if not other or not self:
            return other or self
        joined = {name: torch.cat([column, getattr(other, name)]) for name, column in self._columns().items()}
        return Photos(**joined, paths=self.paths + other.paths)

    def with_role(self, role: Role) -> "Photos":
        return replace(self, roles=torch.full_like(self.roles, role))

    def without_copies(self) -> "Photos":
        """The first of those with one content and one label."""
        _, kind = torch.cat([self.keys, self.targets[:, None]], dim=1).unique(dim=0, return_inverse=True)
        index = torch.arange(len(self))
        return self.where(
            torch.empty_like(index).scatter_reduce(0, kind, index, "amin", include_self=False)[kind] == index
        )

    def training_keys(self) -> set[bytes]:
        return {key.tobytes() for key in self.keys[self.is_fitted_on].numpy()}

    @property
    def is_fitted_on(self) -> Tensor:
        return self.roles <= Role.SEEN

    def tensors(self) -> dict[str, Tensor]:
        paths = torch.frombuffer(bytearray(json.dumps(self.paths).encode()), dtype=torch.uint8)
        return self._columns() | {"paths": paths}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Photos":
        columns = dict(tensors)
        return cls(paths=json.loads(columns.pop("paths").numpy().tobytes()), **columns)

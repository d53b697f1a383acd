"""What a model remembers of its photos, so that it can be refitted without them."""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from itertools import compress

import torch
from torch import Tensor

from protect.datasets.base import Datum
from protect.hierarchy.tree import ROOT, Tree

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

    def moved(self, destinations: Mapping[int, int]) -> "Photos":
        """On another tree, without those whose node has no place there."""
        targets = torch.tensor([destinations.get(node, ROOT) for node in self.targets.tolist()])
        return replace(self, targets=targets).where(targets != ROOT)

    def joined_by(self, given: "Photos") -> "tuple[Photos, int]":
        """With `given` last, in the place of any with their content; and how many of those had another label."""
        given_labels = set(zip(given.hashes, given.targets.tolist(), strict=True))
        given_hashes = set(given.hashes)
        is_kept = torch.tensor([key not in given_hashes for key in self.hashes])
        replaced = self.where(~is_kept)
        corrected = {key for key, _ in set(zip(replaced.hashes, replaced.targets.tolist(), strict=True)) - given_labels}

        # A tower that was tuned on a photo has still seen it, and the photo is still of its group.
        row_of = {key: row for row, key in enumerate(replaced.hashes)}
        roles, groups = given.roles.clone(), given.groups.clone()
        for row, key in enumerate(given.hashes):
            if (earlier := row_of.get(key)) is not None:
                roles[row] = Role.SEEN if replaced.roles[earlier] == Role.SEEN else roles[row]
                groups[row] = groups[row] or replaced.groups[earlier]
        return self.where(is_kept) + replace(given, roles=roles, groups=groups), len(corrected)

    @property
    def hashes(self) -> list[bytes]:
        return [key.tobytes() for key in self.keys.numpy()]

    def training_keys(self) -> set[bytes]:
        return set(compress(self.hashes, self.is_fitted_on.tolist()))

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

"""Lay sentences out without padding, with their common beginning stored once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from protect.encoders.block import attention

# Token ids from the start token to the end token. `slot(m)` stands for learned vector m.
Sentence = tuple[int, ...]

# Attention runs within rows. Longer ones waste more of it on masked pairs, shorter ones pack less tightly.
ROW_LENGTH = 24
GPU_TILE = 64  # keys that a GPU's attention takes at once, however few of them are there


def slot(index: int) -> int:
    return -1 - index


def common_length(sentences: Sequence[Sentence]) -> int:
    """How many leading tokens all the sentences share, leaving each its end token."""
    first, last = min(sentences), max(sentences)
    limit = min(map(len, sentences)) - 1
    return next((i for i in range(limit) if first[i] != last[i]), limit)


@dataclass(frozen=True)
class Packing:
    """A flat run of cells, cut into rows: the shared prefix first, then the rest of each sentence."""

    shared: int
    tokens: Tensor  # [cell], 0 where the cell is empty or holds a learned vector
    positions: Tensor  # [cell], the token's place in its sentence
    owners: Tensor  # [cell], its sentence; 0 in the prefix and in empty cells
    starts: Tensor  # [sentence], the cell of its first token after the prefix
    ends: Tensor  # [sentence], the cell of its end token
    slot_cells: Tensor  # the cells that hold learned vectors,
    slot_indices: Tensor  # and which vector each holds
    mask: Tensor  # [row, 1, cell in row, prefix + cell in row], additive

    def attend(self, qkv: Tensor) -> Tensor:
        """Each token attends to the prefix and to its own sentence so far."""
        groups, rows = len(qkv), len(self.mask)
        query, key, value = qkv.unflatten(1, (rows, -1)).permute(3, 0, 1, 4, 2, 5)
        key, value = (
            torch.cat([part[:, :1, :, : self.shared].expand(-1, rows, -1, -1, -1), part], dim=3).flatten(0, 1)
            for part in (key, value)
        )
        mask = self.mask if groups == 1 else self.mask.repeat(groups, 1, 1, 1)
        # A view of the queries would keep all of `qkv` alive for the backward pass.
        mixed = attention(query.flatten(0, 1).contiguous(), key, value, mask)
        return mixed.transpose(1, 2).reshape(groups, qkv.shape[1], -1)

    def cells_of(self, other: "Packing") -> Tensor:
        """For each cell of another packing of the same sentences, the cell here with the same token."""
        in_sentence = self.starts[other.owners] + other.positions - self.shared
        return torch.where(other.positions < self.shared, other.positions, in_sentence)


def _place(lengths: list[int], shared: int, row_length: int) -> tuple[list[int], int]:
    """Fill each row with the longest sentences that still fit. Returns their first cells and the row count."""
    waiting: dict[int, list[int]] = defaultdict(list)
    for sentence, length in enumerate(lengths):
        waiting[length].append(sentence)
    starts = [0] * len(lengths)
    row, used = 0, shared
    while waiting:
        length = max((length for length in waiting if used + length <= row_length), default=0)
        if not length:
            row, used = row + 1, 0
            continue
        starts[waiting[length].pop()] = row * row_length + used
        used += length
        if not waiting[length]:
            del waiting[length]
    return starts, row + 1


@lru_cache(maxsize=32)
def pack(sentences: tuple[Sentence, ...], shared: int, device: torch.device, dtype: torch.dtype) -> Packing:
    lengths = np.array([len(sentence) - shared for sentence in sentences])
    row_length = max(ROW_LENGTH, shared, int(lengths.max()))
    if device.type == "cuda":
        row_length += -(shared + row_length) % GPU_TILE
    first_cells, rows = _place(lengths.tolist(), shared, row_length)
    starts = np.array(first_cells)

    owner = np.repeat(np.arange(len(sentences)), lengths)
    offset = np.arange(len(owner)) - (lengths.cumsum() - lengths)[owner]
    cells = starts[owner] + offset
    tokens, positions = np.zeros((2, rows * row_length), dtype=np.int64)
    owners = np.full_like(tokens, -1)
    tokens[:shared], positions[:shared] = sentences[0][:shared], np.arange(shared)
    tokens[cells] = list(chain.from_iterable(sentence[shared:] for sentence in sentences))
    positions[cells], owners[cells] = shared + offset, owner

    row_owner, row_position = owners.reshape(rows, -1, 1), positions.reshape(rows, -1, 1)
    sees_prefix = np.arange(shared) <= row_position
    sees_row = (row_owner >= 0) & (row_owner == row_owner.swapaxes(1, 2)) & np.tri(row_length, dtype=bool)
    mask = np.where(np.concatenate([sees_prefix, sees_row], axis=2), 0, -np.inf)[:, None]

    (slot_cells,) = np.nonzero(tokens < 0)
    indices = tokens.clip(0), positions, owners.clip(0), starts, starts + lengths - 1, slot_cells
    return Packing(
        shared,
        *(torch.from_numpy(array).to(device) for array in (*indices, -1 - tokens[slot_cells])),
        mask=torch.from_numpy(mask).to(device, dtype),  # type: ignore[misc]
    )

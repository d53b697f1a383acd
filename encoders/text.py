"""The one text encoder: every method describes its prompts to it as a `TextPrompt`."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from protect.encoders.block import FrozenNorm, frozen, frozen_blocks
from protect.encoders.packing import Packing, Sentence, common_length, pack
from protect.encoders.prepared import once

# Names are encoded in chunks of about this many tokens. Activations past the second figure are not kept
# for the backward pass but computed again.
CHUNK_TOKENS = {"cpu": 2048, "cuda": 32768}
KEPT_BYTES = {"cpu": 800e6, "cuda": 10e9}
NORM_EPS = 1e-5


@dataclass(frozen=True)
class Fork:
    """Per-sentence vectors, blended into the slots at the input of one block."""

    block: int
    tokens: Tensor  # [sentence, slot, width]
    weight: float = 1.0


@dataclass(frozen=True)
class TextPrompt:
    """What fills the sentences' slots."""

    context: Tensor  # [slot, width], [sentence, slot, width] or [image, 1, slot, width]
    deep: Sequence[Tensor] = ()  # [slot, width] each, replacing the slots at blocks 1, 2, ...
    fork: Fork | None = None

    def for_sentences(self, chunk: slice) -> "TextPrompt":
        return replace(
            self,
            context=self.context[chunk] if self.context.dim() == 3 else self.context,
            fork=self.fork and replace(self.fork, tokens=self.fork.tokens[chunk]),
        )


@dataclass(frozen=True)
class _Chunk:
    sentences: slice
    tokens: int  # past those that all the sentences share
    packing: Packing
    forked: Packing | None  # from a fork's block on


def _before_slots(sentences: Sequence[Sentence]) -> int:
    shared = common_length(sentences)
    return next((i for i in range(shared) if sentences[0][i] < 0), shared)


def _parts(sizes: Sequence[int], budget: int) -> Iterator[slice]:
    """Consecutive slices of about equal size, none much over the budget."""
    totals = list(accumulate(sizes))
    count = math.ceil(totals[-1] / budget)
    stops = {bisect_left(totals, totals[-1] * part / count) + 1 for part in range(1, count + 1)}
    return (slice(start, stop) for start, stop in pairwise([0, *sorted(stops)]))


class TextEncoder(nn.Module):
    def __init__(self, tensors: Mapping[str, Tensor], dtype: torch.dtype, heads: int, activation: str) -> None:
        super().__init__()
        self.dtype = dtype
        self.token_embedding = nn.Embedding.from_pretrained(frozen(tensors["token_embedding.weight"]))
        self.positional_embedding = frozen(tensors["pos_embed"])
        self.blocks = frozen_blocks(tensors, dtype, heads, activation, NORM_EPS)
        self.final_norm = FrozenNorm(tensors, "norm", NORM_EPS)
        self.projection = frozen(tensors["text_projection"])
        self.width: int = self.token_embedding.embedding_dim
        # A block keeps its two norms' inputs in fp32, and about ten widths from its attention and its MLP.
        self._bytes_per_token = len(self.blocks) * self.width * (2 * 4 + 10 * dtype.itemsize)

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.token_embedding.weight[list(tokens)]

    def forward(self, sentences: Sequence[Sentence], prompt: TextPrompt | None = None, unit: bool = True) -> Tensor:
        """Features as [sentence, dim], or as [image, sentence, dim] where each image has its own context."""
        prompt = prompt or TextPrompt(self.projection.new_zeros(0, self.width))
        per_image = prompt.context.dim() == 4
        device = "cpu" if self.projection.is_cpu else "cuda"
        layout = CHUNK_TOKENS[device], prompt.context.dim() == 3, prompt.fork is not None
        chunks = once(sentences, layout, lambda: self._lay_out(sentences, *layout))
        tokens = sum(chunk.tokens for chunk in chunks)
        contexts = prompt.context.split(max(1, CHUNK_TOKENS[device] // tokens)) if per_image else [prompt.context]

        # The last chunks are the ones kept: the backward pass frees them before it recomputes the others.
        groups, tokens_left = [], tokens * (len(prompt.context) if per_image else 1)
        for context in contexts:
            parts = []
            for chunk in chunks:
                encode = partial(self._encode, chunk, replace(prompt, context=context).for_sentences(chunk.sentences))
                is_kept = tokens_left * self._bytes_per_token <= KEPT_BYTES[device]
                tokens_left -= chunk.tokens * (len(context) if per_image else 1)
                if torch.is_grad_enabled() and not is_kept:
                    parts.append(checkpoint(encode, use_reentrant=False, preserve_rng_state=False))
                else:
                    parts.append(encode())
            groups.append(torch.cat(parts, dim=1))
        features = torch.cat(groups) if per_image else groups[0][0]
        return F.normalize(features, dim=-1) if unit else features

    def _lay_out(self, sentences: Sequence[Sentence], budget: int, own_contexts: bool, forks: bool) -> list[_Chunk]:
        """All that depends on the tokens alone. Sentences share no slot that each fills for itself."""
        shared_length, device = _before_slots if own_contexts else common_length, self.projection.device
        shared, chunks = shared_length(sentences), []
        sizes = [len(sentence) - shared for sentence in sentences]
        for part in _parts(sizes, budget):
            own = tuple(sentences[part])
            forked = pack(own, _before_slots(own), device, self.dtype) if forks else None
            chunks.append(_Chunk(part, sum(sizes[part]), pack(own, shared_length(own), device, self.dtype), forked))
        return chunks

    def _encode(self, chunk: _Chunk, prompt: TextPrompt) -> Tensor:
        packing = chunk.packing
        x = _fill(self.token_embedding(packing.tokens)[None], packing, prompt.context)
        x = x + self.positional_embedding[packing.positions]
        for index, block in enumerate(self.blocks):
            if 0 < index <= len(prompt.deep):
                x = _fill(x, packing, prompt.deep[index - 1])
            if prompt.fork and chunk.forked and index == prompt.fork.block:
                x, packing = x.index_select(1, packing.cells_of(chunk.forked)), chunk.forked
                x = x.lerp(_fill(x, packing, prompt.fork.tokens), prompt.fork.weight)
            if index < len(self.blocks) - 1:
                x = block(x, packing.attend)
        x = self.blocks[-1](x, lambda qkv: packing.attend(qkv)[:, packing.ends], keep=packing.ends)
        return self.final_norm(x) @ self.projection


def _fill(x: Tensor, packing: Packing, vectors: Tensor) -> Tensor:
    """Overwrite the slots of x, [image, cell, width]; `vectors` has any of a context's shapes."""
    indices = packing.slot_indices
    if vectors.dim() == 3:
        indices = indices + packing.owners[packing.slot_cells] * vectors.shape[1]
    table = vectors.flatten(1, 2) if vectors.dim() == 4 else vectors.reshape(1, -1, x.shape[-1])
    # index_select, because the gradient of plain indexing is summed in no fixed order on a CPU.
    values = table.index_select(1, indices)
    groups = max(len(x), len(values))
    return x.expand(groups, -1, -1).index_copy(1, packing.slot_cells, values.expand(groups, -1, -1))

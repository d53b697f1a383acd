"""Turn templates and names into sentences of token ids."""

from functools import lru_cache
from typing import Any

from protect.encoders.packing import Sentence, slot


def check_room(name: str, excess: int, context_length: int) -> None:
    if excess > 0:
        raise ValueError(
            f"The name {name[:60]!r} with its prompt is {excess} tokens too long for the text tower, "
            f"which reads {context_length}. Shorten the name or the prompt."
        )


class Tokenizer:
    def __init__(self, source: Any) -> None:
        self._source = source
        self.room: int = source.context_length - 2  # between the start and end tokens
        self.sentence = lru_cache(maxsize=1 << 17)(self._sentence)

    def encode(self, text: str) -> Sentence:
        # A name that spells out a special token must not end the sentence early.
        special = self._source.all_special_ids
        return tuple(token for token in self._source.encode(text) if token not in special)

    def _sentence(self, template: str, name: str, slots: int = 0, slots_before_name: int | None = None) -> Sentence:
        """`template` filled with `name`, its first `slots` tokens giving way to learned vectors.

        With `slots_before_name`, the name moves forward to follow that many of them.
        """
        spoken = name.replace("_", " ")
        words = self.encode(template.replace("{}", spoken))[slots:]
        context = tuple(map(slot, range(slots)))
        ahead = slots if slots_before_name is None else slots_before_name
        moved = len(self.encode(spoken)) if ahead < slots else 0
        body = context[:ahead] + words[:moved] + context[ahead:] + words[moved:]

        check_room(name, len(body) - self.room, self._source.context_length)
        return (self._source.sot_token_id, *body, self._source.eot_token_id)

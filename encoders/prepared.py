"""Work on a list of names that is done once, so that a training step is left with tensors alone."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Prepared(list[Item]):
    """A list that is never changed, and so keeps what is worked out from it. `torch.compile` can read what it kept."""

    def __init__(self, items: Iterable[Item]) -> None:
        super().__init__(items)
        self.kept: dict[Hashable, Any] = {}


def once(items: Sequence[Any], key: Hashable, work: Callable[[], Result]) -> Result:
    """`key` holds all that the result depends on besides the items. Other sequences keep nothing."""
    if not isinstance(items, Prepared):
        return work()
    if key not in items.kept:
        items.kept[key] = work()
    return items.kept[key]

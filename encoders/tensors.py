"""A checkpoint's tensors, read as they are asked for, so that the file is never in memory beside the tower."""

from collections.abc import Callable, Iterator, Mapping

from safetensors import safe_open
from torch import Tensor


class LazyTensors(Mapping[str, Tensor]):
    """`sources` gives each name what `read` takes."""

    def __init__(self, sources: Mapping[str, str], read: Callable[[str], Tensor]) -> None:
        self._sources, self._read = sources, read

    def __getitem__(self, name: str) -> Tensor:
        return self._read(self._sources[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def tensors_in(path: str) -> LazyTensors:
    def read(name: str) -> Tensor:
        with safe_open(path, "pt") as file:  # a mapping of its own, which ends with the tensor
            return file.get_tensor(name)

    with safe_open(path, "pt") as file:
        return LazyTensors({name: name for name in file.keys()}, read)  # noqa: SIM118  it is no dict

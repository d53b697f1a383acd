"""Classes by name, as in Dassl: `@DATASET_REGISTRY.register()`."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, TypeVar

from protect.hierarchy.tree import suggestion

Class = TypeVar("Class", bound=type)


class Registry:
    def __init__(self, kind: str, *built_in_modules: str) -> None:
        self._kind = kind
        self._built_in_modules = built_in_modules
        self._classes: dict[str, Any] = {}

    def register(self, force: bool = False) -> Callable[[Class], Class]:
        def add(cls: Class) -> Class:
            if not cls.__module__.startswith("protect."):
                self._load()
            if cls.__name__ in self._classes and not force:
                raise ValueError(f"A {self._kind} named {cls.__name__} is already registered.")
            self._classes[cls.__name__] = cls
            return cls

        return add

    def get(self, name: str) -> Any:
        if name not in self._load():
            known = ", ".join(self)
            raise ValueError(f"There is no {self._kind} named {name!r}.{suggestion(name, self)} Choose from: {known}.")
        return self._classes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._load()))

    def _load(self) -> dict[str, Any]:
        for module in self._built_in_modules:
            import_module(module)
        return self._classes


BUILT_IN = ("cifar", "sun", "imagenet", "coop", "protect_lists")
DATASET_REGISTRY = Registry("dataset", *(f"protect.datasets.{name}" for name in BUILT_IN))


def dataset_name(name: str) -> str:
    """The registered name, given that or the name of a file in configs/datasets."""
    known = {other.lower(): other for other in DATASET_REGISTRY} | {"dtd": "DescribableTextures"}
    return known.get(name.lower().replace("_", ""), name)

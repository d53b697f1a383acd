"""What a model needs of its classifier, whether that is a head or a method with learned prompts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from protect.classifier.calibration import HeldOut
from protect.classifier.familiarity import Scores
from protect.classifier.kernel import Layout
from protect.classifier.photos import Photos
from protect.encoders.backbone import Backbone
from protect.encoders.image_files import Picture
from protect.encoders.pipeline import Batch
from protect.hierarchy.tree import Tree

Label = int | str  # a node, or a name outside the tree


class Classifier(ABC):
    """Its tree, features and scores are on the CPU, wherever its towers run."""

    tree: Tree
    backbones: Sequence[Backbone]
    layout: Layout
    is_zero_shot: bool
    changes_images: bool  # whether its features begin with something else than the backbone's own embedding
    scores_any_name = True

    @abstractmethod
    def batches(self, pictures: Iterable[Picture], size: int, cached: bool = True) -> Iterator[Batch]:
        """The pictures' features."""

    @abstractmethod
    def score(self, features: Tensor, without: Tensor | None = None) -> Scores: ...

    @abstractmethod
    def by_name(self, labels: Sequence[Label]) -> Callable[[Tensor], Tensor]:
        """From features to [picture, label] logits, each from that label alone."""

    @abstractmethod
    def refitted(
        self, tree: Tree, origins: Mapping[int, int], photos: Photos | None
    ) -> "tuple[Classifier, HeldOut | None]":
        """The same on another tree or other photos. `origins` gives the old node of each new one that has one."""

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """All that it has learned."""

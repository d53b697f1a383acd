"""What a native method is: a function from images and label names to logits, with optional loss terms."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from protect.classifier.saved_model import SavedModel
from protect.configs.merge import coerce
from protect.encoders.backbone import Backbone
from protect.encoders.prepared import Prepared
from protect.hierarchy.tree import Tree


class Term(NamedTuple):
    weight: float
    value: Tensor


@dataclass(frozen=True)
class Step:
    """What a method's own terms may read. Text and logits cover every leaf, whatever the batch or the cut."""

    labels: Tensor  # [image]; -1 for an image labelled only with an inner node
    image_features: Tensor  # [image, dim]
    text_features: Any  # what `encode_names` gives for the leaves
    logits: Tensor  # [image, leaf]
    frozen_features: Callable[[], Tensor]  # of the same views, computed only if asked for


@dataclass(frozen=True)
class Shots:
    """The training set, for a method that looks at all of it before or after training."""

    tree: Tree
    labels: Tensor
    targets: Tensor  # the same as nodes
    frozen_features: Callable[[], Tensor]  # of one view of each image
    inputs: Callable[[], Iterator[Tensor]]  # what `encode_images` takes at test time, in batches and in order


class Method(nn.Module):
    """Holds the learned tensors alone. Only `encode_names` has to be overridden.

    A subclass takes its settings as keyword arguments with defaults, and names their config keys in
    `config_keys`. Persistent buffers are saved with the model, the others only in checkpoints.
    """

    config_keys: ClassVar[dict[str, str]] = {}
    prompts_images: ClassVar[bool] = False  # whether `encode_images` takes pixels rather than frozen features
    feature_kind = "embedding"  # give it beside your own `frozen_features` to have them cached, and change it with them
    is_zero_shot: ClassVar[bool] = False  # whether it learns nothing from images
    has_fixed_step: ClassVar[bool]  # True lets a GPU replay a plug-in's step without running its Python
    scores_any_name = True

    def __init__(self, backbone: Backbone, classnames: Sequence[str]) -> None:
        super().__init__()
        self.backbone, self.classnames = backbone, Prepared(classnames)

    @classmethod
    def config_defaults(cls) -> dict[str, Any]:
        parameters = inspect.signature(cls).parameters
        return {key: parameters[argument].default for argument, key in cls.config_keys.items()}

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], backbone: Backbone, classnames: Sequence[str]) -> Self:
        defaults = cls.config_defaults()
        arguments = {
            argument: coerce(key, settings[key], defaults[key])
            for argument, key in cls.config_keys.items()
            if key in settings
        }
        return cls(backbone, classnames, **arguments).to(backbone.device)

    def describe(self) -> str:
        """A line for the log, such as the prompt really used."""
        return ""

    def frozen_features(self, images: Tensor) -> Tensor:
        """All that is read of an image without prompts, as [image, feature], CLIP's own embedding first."""
        return self.backbone.image(images)

    def encode_images(self, inputs: Tensor) -> Tensor:
        return inputs

    def encode_names(self, names: Sequence[str]) -> Any:
        """One row a name, each from that name alone: usually unit features."""
        raise NotImplementedError

    def logits(self, image_features: Tensor, text_features: Any) -> Tensor:
        return self.backbone.logit_scale * image_features @ text_features.T

    def terms(self, step: Step) -> dict[str, Term]:
        """Loss terms to add to the cross-entropy, or to ProTeCt's losses in a twin."""
        return {}

    def gradients(self, loss: Tensor, step: Step, gradients_of: Callable[[Tensor], list[Tensor]]) -> list[Tensor]:
        """What the optimiser receives, for each parameter in order."""
        return gradients_of(loss)

    def before_training(self, shots: Shots) -> None:
        pass

    def after_epoch(self, epoch: int) -> None:
        """`epoch` counts from 1."""

    def after_training(self, shots: Shots) -> None:
        pass

    def adopt(self, saved: SavedModel) -> SavedModel:
        """Called before a saved model's tensors are assigned, for a method that has to make room for them."""
        return saved

    def name_for_upstream(self, key: str) -> str | None:
        """The tensor here that an upstream checkpoint's key fills, or None for one that was never used."""
        return key

    @property
    def cache_kind(self) -> str | None:
        """Names the frozen features in the cache. A plug-in's are its own, and are kept only if it names them."""
        owner = next(cls for cls in type(self).__mro__ if "frozen_features" in vars(cls))
        if "feature_kind" not in vars(owner):
            return None
        return self.feature_kind if owner.__module__.startswith("protect.") else f"{owner.__name__}-{self.feature_kind}"

    @property
    def adjusts_gradients(self) -> bool:
        return type(self).gradients is not Method.gradients

    @property
    def reads_every_leaf(self) -> bool:
        return type(self).terms is not Method.terms or self.adjusts_gradients

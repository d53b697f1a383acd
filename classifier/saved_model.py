"""The model format: `model.json` describes the model, and names its files of tensors by their hashes."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
from torch import Tensor, nn

from protect.atomic import PARTIAL_PREFIX, write_files
from protect.classifier.calibration import Calibration
from protect.classifier.names import TEMPLATES
from protect.classifier.outlook import Outlook
from protect.classifier.photos import Photos
from protect.hierarchy.tree import Tree

if TYPE_CHECKING:
    from protect.encoders.backbone import Backbone

FORMAT_VERSION = 2
DESCRIPTION_FILE, TENSOR_FILE, PHOTOS_FILE = "model.json", "model.safetensors", "photos.safetensors"
HASH_KEYS = {TENSOR_FILE: "tensors_sha256", PHOTOS_FILE: "photos_sha256"}
NEXT_PREFIX, UNLABELLED = ".next-", "unlabelled"
NAME_KEYS = ("TRAINER.NAME", "MODEL.BACKBONE.NAME")


@dataclass(frozen=True)
class Options:
    templates: Sequence[str] = TEMPLATES  # of a head's prompts
    by_frequency: bool = False
    seed: int = 0
    unlisted_weight: float = 0.1  # of the odds that a picture is of none of the labels asked about
    has_hard_photos: bool = False  # some were added for being hard, so they are no fair sample


FORMAT_1_OPTIONS = Options(
    (
        *("itap of a {}.", "a bad photo of the {}.", "a origami {}.", "a photo of the large {}."),
        *("a {} in a video game.", "art of the {}.", "a photo of the small {}.", "a photo of a {}."),
    ),
    unlisted_weight=0.0,
)


@dataclass
class SavedModel:
    settings: dict[str, Any]  # the trainer, the backbone and the method's own config keys
    preprocessing: dict[str, Any]
    backbone_weights: str
    tree: Tree
    tensors: dict[str, Tensor]
    epoch: int = 0
    calibration: Calibration | None = None
    outlook: Outlook | None = None
    photos: Photos | None = None
    options: Options = field(default_factory=Options)
    unlabelled: Tensor | None = None  # the features of photos without labels, kept with the others
    digest: str = field(default="", init=False)

    @classmethod
    def of(
        cls,
        settings: dict[str, Any],
        backbone: "Backbone | Sequence[Backbone]",
        tree: Tree,
        tensors: dict[str, Tensor],
        epoch: int = 0,
    ) -> "SavedModel":
        parts = backbone if isinstance(backbone, Sequence) else [backbone]
        named = settings | {"MODEL.BACKBONE.NAME": "+".join(part.name for part in parts)}
        weights = "+".join(part.weights_id for part in parts)
        return cls(named, asdict(parts[0].preprocessing), weights, tree, tensors, epoch)

    def check_backbone(self, *parts: "Backbone") -> None:
        if "+".join(part.weights_id for part in parts) != self.backbone_weights:
            name = "+".join(part.name for part in parts)
            raise ValueError(f"The model was trained on other weights than those that {name} now has.")

    def save(self, folder: Path) -> None:
        """The tensors are written beside the old ones. Replacing the description then makes them the model."""
        learned = {key: tensor.cpu().contiguous().clone() for key, tensor in self.tensors.items()}  # none shared
        contents = {TENSOR_FILE: safetensors.torch.save(learned)}
        if self.photos:
            unlabelled = {} if self.unlabelled is None else {UNLABELLED: self.unlabelled}
            contents[PHOTOS_FILE] = safetensors.torch.save(self.photos.tensors() | unlabelled)
        description: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "preprocessing": self.preprocessing,
            "backbone_weights": self.backbone_weights,
            "epoch": self.epoch,
            **{HASH_KEYS[name]: hashlib.sha256(content).hexdigest() for name, content in contents.items()},
            "tree": self.tree.to_dict(),
            "options": asdict(self.options),
            "outlook": asdict(self.outlook) if self.outlook else None,
            "calibration": asdict(self.calibration) if self.calibration else None,
        }
        waiting = {name: folder / _next_name(name, description[HASH_KEYS[name]]) for name in contents}
        write_files({waiting[name]: content for name, content in contents.items()})
        write_files({folder / DESCRIPTION_FILE: json.dumps(description)})
        for name, path in waiting.items():
            path.replace(folder / name)
        for stale in [*folder.glob(f"{NEXT_PREFIX}*"), *([] if self.photos else [folder / PHOTOS_FILE])]:
            stale.unlink(missing_ok=True)

    @classmethod
    def load(cls, folder: Path, with_photos: bool = True) -> "SavedModel":
        """A model whose photos' file was deleted still predicts."""
        text = (folder / DESCRIPTION_FILE).read_bytes()
        try:
            description = json.loads(text)
            if (version := description["format_version"]) > FORMAT_VERSION:
                raise ValueError(f"it has format version {version}, so it needs a newer release")
            model = cls(
                dict(description["settings"]),
                dict(description["preprocessing"]),
                description["backbone_weights"],
                Tree(**description["tree"]),
                _read_tensors(_file_of(folder, TENSOR_FILE, description), description[HASH_KEYS[TENSOR_FILE]]),
                description["epoch"],
                Calibration.from_dict(description["calibration"]) if description["calibration"] else None,
                Outlook(**description["outlook"]) if description.get("outlook") else None,
                options=Options(**description["options"]) if version > 1 else FORMAT_1_OPTIONS,
            )
            photos_hash = with_photos and description.get(HASH_KEYS[PHOTOS_FILE])
            if photos_hash and (file := _file_of(folder, PHOTOS_FILE, description)).exists():
                remembered = _read_tensors(file, photos_hash)
                model.unlabelled = remembered.pop(UNLABELLED, None)
                model.photos = Photos.from_tensors(remembered)
            if not all(isinstance(model.settings[key], str) for key in NAME_KEYS):
                raise ValueError(f"{' and '.join(NAME_KEYS)} must be text")
        except (AttributeError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            cause = f"{DESCRIPTION_FILE} lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"Cannot open the model {folder}: {cause}.") from error
        model.digest = description[HASH_KEYS[TENSOR_FILE]]
        return model


def is_leftover(path: Path) -> bool:
    """Of a save that was killed."""
    return path.name.startswith((NEXT_PREFIX, PARTIAL_PREFIX))


def _next_name(name: str, digest: str) -> str:
    return f"{NEXT_PREFIX}{digest[:16]}-{name}"


def _file_of(folder: Path, name: str, description: Mapping[str, Any]) -> Path:
    """Still under its waiting name, if a save was killed just after the description was replaced."""
    waiting = folder / _next_name(name, description[HASH_KEYS[name]])
    return waiting if waiting.exists() else folder / name


def _read_tensors(file: Path, digest: str) -> dict[str, Tensor]:
    if hashlib.sha256(content := file.read_bytes()).hexdigest() != digest:
        raise ValueError(f"{file.name} is damaged, or is not the one that {DESCRIPTION_FILE} describes")
    return safetensors.torch.load(content)


def learned_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's state without its frozen parameters."""
    state = module.state_dict(keep_vars=True)
    return {key: t.detach() for key, t in state.items() if t.requires_grad or not isinstance(t, nn.Parameter)}


def assign_tensors(module: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Strictly: each learned tensor is filled and none is left over. An empty buffer takes any shape."""
    own = learned_tensors(module)
    tensors = {key: tensor for key, tensor in tensors.items() if key in own or tensor.numel()}
    problems = [f"it lacks {key}" for key in own if key not in tensors]
    for key, tensor in tensors.items():
        if key not in own:
            problems.append(f"{key} has no place")
        elif own[key].numel() and own[key].shape != tensor.shape:
            problems.append(f"{key} is {list(tensor.shape)} there and {list(own[key].shape)} here")
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(f"{source} does not fit this trainer and its settings: {'; '.join(problems[:5])}{more}.")
    for key, tensor in tensors.items():
        if own[key].numel():
            own[key].copy_(tensor)
        else:
            path, _, name = key.rpartition(".")
            setattr(module.get_submodule(path), name, tensor.to(own[key].device))

"""The model format: `model.safetensors` holds the learned tensors, and `model.json` all else that is needed."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
from torch import Tensor, nn

from protect.atomic import write_files
from protect.hierarchy.calibration import Calibration
from protect.hierarchy.tree import Tree

if TYPE_CHECKING:  # `protect tree show` reads models without loading open_clip
    from protect.encoders.backbone import Backbone

FORMAT_VERSION = 1
DESCRIPTION_FILE, TENSOR_FILE = "model.json", "model.safetensors"
NAME_KEYS = ("TRAINER.NAME", "MODEL.BACKBONE.NAME")


@dataclass
class SavedModel:
    settings: dict[str, Any]  # the trainer, the backbone and the method's own config keys
    preprocessing: dict[str, Any]
    backbone_weights: str
    tree: Tree
    tensors: dict[str, Tensor]
    epoch: int = 0
    calibration: Calibration | None = None
    digest: str = field(default="", init=False)

    @classmethod
    def of(
        cls, settings: dict[str, Any], backbone: "Backbone", tree: Tree, tensors: dict[str, Tensor], epoch: int = 0
    ) -> "SavedModel":
        named = settings | {"MODEL.BACKBONE.NAME": backbone.name}
        return cls(named, asdict(backbone.preprocessing), backbone.weights_id, tree, tensors, epoch)

    def check_backbone(self, backbone: "Backbone") -> None:
        if backbone.weights_id != self.backbone_weights:
            raise ValueError(f"The model was trained on other weights than those that {backbone.name} now has.")

    def save(self, folder: Path) -> None:
        content = safetensors.torch.save({key: tensor.cpu().contiguous() for key, tensor in self.tensors.items()})
        description = {
            "format_version": FORMAT_VERSION,
            "settings": self.settings,
            "preprocessing": self.preprocessing,
            "backbone_weights": self.backbone_weights,
            "epoch": self.epoch,
            "tensors_sha256": hashlib.sha256(content).hexdigest(),
            "tree": self.tree.to_dict(),
            "calibration": asdict(self.calibration) if self.calibration else None,
        }
        write_files({folder / DESCRIPTION_FILE: json.dumps(description), folder / TENSOR_FILE: content})

    @classmethod
    def load(cls, folder: Path) -> "SavedModel":
        text, content = ((folder / name).read_bytes() for name in (DESCRIPTION_FILE, TENSOR_FILE))
        try:
            description = json.loads(text)
            if description["format_version"] > FORMAT_VERSION:
                raise ValueError(f"it has format version {description['format_version']}, so it needs a newer release")
            if hashlib.sha256(content).hexdigest() != description["tensors_sha256"]:
                raise ValueError(f"{TENSOR_FILE} is damaged, or is not the one that {DESCRIPTION_FILE} describes")
            model = cls(
                dict(description["settings"]),
                dict(description["preprocessing"]),
                description["backbone_weights"],
                Tree(**description["tree"]),
                safetensors.torch.load(content),
                description["epoch"],
                Calibration(**description["calibration"]) if description["calibration"] else None,
            )
            if not all(isinstance(model.settings[key], str) for key in NAME_KEYS):
                raise ValueError(f"{' and '.join(NAME_KEYS)} must be text")
        except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
            cause = f"{DESCRIPTION_FILE} lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"Cannot open the model {folder}: {cause}.") from error
        model.digest = description["tensors_sha256"]
        return model


def learned_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's state without its frozen parameters."""
    state = module.state_dict(keep_vars=True)
    return {key: t.detach() for key, t in state.items() if t.requires_grad or not isinstance(t, nn.Parameter)}


def assign_tensors(module: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Strictly: each learned tensor is filled and none is left over. An empty buffer takes any shape."""
    own = learned_tensors(module)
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

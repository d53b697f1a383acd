"""Export a model as one ONNX file, which runs without PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from protect.atomic import appearing
from protect.classifier.base import Classifier
from protect.classifier.calibration import Calibration
from protect.classifier.preset import HeadClassifier
from protect.encoders.backbone import Backbone
from protect.encoders.linear import use_plain_products
from protect.guest import borrowed_generators, on_our_terms
from protect.labelled import PathLike
from protect.model import Model
from protect.opening import load
from protect.trainers.classifier import MethodClassifier

TOOLS = ("onnx", "onnx_ir", "onnxruntime", "onnxscript")
LARGEST_FILE = 2**31 - 1  # protobuf's limit, in bytes


def check_export(path: Path, overwrite: bool) -> None:
    """What can be refused before a model is opened. No file of a model, a run or a backbone ends in .onnx."""
    if missing := [name for name in TOOLS if not find_spec(name)]:
        raise ValueError(
            f"Exporting needs {', '.join(missing)}. Install the `onnx` extra: `pip install '.[onnx]'` in a clone."
        )
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise ValueError(f"Export to a file whose name ends in .onnx, and not to {path}.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or replace it with --force.")


@on_our_terms()
def export(
    model: Model | PathLike,
    path: PathLike,
    *,
    accuracy: float | None = None,
    batch_size: int = 1,
    overwrite: bool = False,
) -> None:
    """The file takes `batch_size` pictures at a time, and answers as `predict` does in fp32 with this `accuracy`."""
    check_export(Path(path), overwrite)
    from protect.classifier.export import Answering, write_onnx

    if batch_size < 1:
        raise ValueError("The batch size counts from 1.")
    model = model if isinstance(model, Model) else load(model, device="cpu")
    if accuracy is not None and not model.calibration:
        raise ValueError("This model is not calibrated, so it cannot promise an accuracy. Run `protect calibrate`.")
    _check_size(model.classifier)
    answering = Answering(*_traceable(model), model.calibration or Calibration(), accuracy)
    with appearing(Path(path)) as partial:
        write_onnx(answering, partial, batch_size)


def _check_size(classifier: Classifier) -> None:
    frozen = [tensor for backbone in classifier.backbones for tensor in backbone.image.state_dict().values()]
    size = torch.float32.itemsize * sum(tensor.numel() for tensor in [*frozen, *classifier.tensors().values()])
    if size > LARGEST_FILE:
        raise ValueError(
            f"This model's weights take {size / 1e9:.1f} GB, and an ONNX file holds {LARGEST_FILE / 1e9:.1f} GB. "
            "Fit it on a smaller backbone."
        )


def _traceable(model: Model) -> tuple[Classifier, Callable[[Sequence[Tensor]], Tensor]]:
    """Its classifier on plain fp32 backbones of its own, and the function from their images to its features."""
    backbones = [
        Backbone(part.name, "fp32", torch.device("cpu"), **asdict(part.preprocessing))
        for part in model.classifier.backbones
    ]
    for backbone in backbones:
        use_plain_products(backbone.image)
    saved = model.as_saved()
    saved.check_backbone(*backbones)

    if isinstance(model.classifier, HeadClassifier):
        preset = HeadClassifier.restore(saved, backbones)
        return preset, lambda images: torch.cat([preset.tower.encode(*each) for each in enumerate(images)], dim=-1)
    with borrowed_generators():
        tuned = MethodClassifier.restore(saved, backbones[0], "The model")
    if not backbones[0].facts.text_differences:  # CoCoOp runs it for each picture
        use_plain_products(backbones[0].text)
    encode = tuned.method.encode_images if tuned.method.prompts_images else tuned.method.frozen_features
    return tuned, lambda images: encode(*images)

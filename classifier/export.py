"""The road from pixels to answers as one ONNX graph, traced from the code that `predict` runs."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import onnx_ir
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from protect.classifier.base import Classifier
from protect.classifier.calibration import Calibration
from protect.classifier.prediction import ROOT_LABEL
from protect.hierarchy.decoding import Decoder
from protect.hierarchy.tree import ROOT
from protect.version import VERSION

OPSET = 18
METADATA_KEY, METADATA_VERSION = "protect", 1
TOLERANCE = 1e-3  # of a probability, between ONNX Runtime and PyTorch


class Answers(NamedTuple):
    probabilities: Tensor  # [picture, node]
    familiar: Tensor
    answer: Tensor  # a node
    leaf: Tensor  # the best one, as a node


class Answering(nn.Module):
    """Takes [picture, height, width, 3] bytes for each backbone. `encode` maps their normalised images to features."""

    def __init__(
        self,
        classifier: Classifier,
        encode: Callable[[Sequence[Tensor]], Tensor],
        calibration: Calibration,
        accuracy: float | None,
    ) -> None:
        super().__init__()
        self.classifier, self.encode, self.calibration, self.accuracy = classifier, encode, calibration, accuracy
        self.decoder = Decoder(classifier.tree, None, None if accuracy is None else calibration.threshold(accuracy))
        self.inputs = {
            f"pixels_{number}" if number > 1 else "pixels": backbone.preprocessing
            for number, backbone in enumerate(classifier.backbones, 1)
        }

    def forward(self, *pixels: Tensor) -> Answers:
        images = [
            ((own.float() / 255 - torch.tensor(view.mean)) / torch.tensor(view.std)).permute(0, 3, 1, 2)
            for own, view in zip(pixels, self.inputs.values(), strict=True)
        ]
        logits, evidence, _ = self.classifier.score(self.encode(images))
        decision = self.decoder.decide(
            self.calibration.tempered(self.decoder.tree, logits), self.calibration.doubt(evidence)
        )
        return Answers(decision.probabilities.float(), decision.familiar, decision.answers, decision.best)

    def metadata(self) -> dict[str, object]:
        tree = self.classifier.tree
        names = [ROOT_LABEL if node == ROOT else name for node, name in enumerate(tree.names)]
        return {
            "format_version": METADATA_VERSION,
            "tree": {"names": names, "parents": tree.parents, "leaves": tree.leaf_nodes},
            "inputs": {name: asdict(preprocessing) for name, preprocessing in self.inputs.items()},
            "accuracy": self.accuracy,
            "threshold": self.decoder.threshold,
        }


@torch.no_grad()
def write_onnx(answering: Answering, path: Path, batch_size: int) -> None:
    """The file is then run on a made-up batch, and must agree with PyTorch."""
    generator = torch.Generator().manual_seed(0)
    pixels = {
        name: torch.randint(256, (batch_size, *preprocessing.size, 3), generator=generator, dtype=torch.uint8)
        for name, preprocessing in answering.inputs.items()
    }
    expected = answering(*pixels.values())  # first, so that the names are encoded outside the graph

    model = _trace(answering, pixels)
    ClearMetadataAndDocStringPass()(model)  # each node has a stack trace, with this machine's paths
    model.producer_name, model.producer_version = "protect-clip", VERSION
    model.metadata_props[METADATA_KEY] = json.dumps(answering.metadata())
    onnx_ir.save(model, path, format="protobuf")

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (actual,) = session.run(["probabilities"], {name: own.numpy() for name, own in pixels.items()})
    if not (error := (torch.from_numpy(actual) - expected.probabilities).abs().max()) <= TOLERANCE:
        raise ValueError(f"This model cannot be exported: in ONNX Runtime its probabilities are off by {error:.2g}.")


def _trace(answering: Answering, pixels: dict[str, Tensor]) -> onnx_ir.Model:
    try:
        with _quietly():
            program = torch.onnx.export(
                answering.eval(),
                tuple(pixels.values()),
                input_names=list(pixels),
                output_names=Answers._fields,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ValueError(f"This model cannot be exported, because its code cannot be traced: {cause}") from error
    assert program
    return program.model


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's remarks are about its own workings."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)

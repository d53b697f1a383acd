"""The arguments of the command that ships a model."""

from pathlib import Path
from typing import Any

from protect.arguments.common import add_force
from protect.arguments.own_data import add_model


def add_commands(add: Any) -> None:
    export = add("export", "shipping_commands:export", "write a model as one ONNX file, which runs without PyTorch")
    add_model(export, skipping=False)
    export.set_defaults(batch_size=1, device="cpu")
    export.add_argument("--out", required=True, type=Path, metavar="FILE.onnx")
    export.add_argument("--accuracy", type=float, help="answer as finely as this accuracy allows, such as 0.95")
    add_force(export)

"""Tune CLIP's prompts from a few images a class, so that its answers hold at every level of a taxonomy."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a clone the subpackages lie beside this folder, and links lead to them. Git on Windows makes no links.
_checkout = Path(__file__).resolve().parent.parent
if (_checkout / "setup.cfg").is_file() and not (_checkout / "protect/hierarchy").is_dir():
    __path__.append(str(_checkout))

if TYPE_CHECKING:
    from protect.classifier.prediction import Prediction
    from protect.estimator import ImageClassifier as ImageClassifier
    from protect.exporting import export
    from protect.fitting import fit
    from protect.hierarchy.files import read_tree
    from protect.hierarchy.reading import Reading
    from protect.inspecting import inspect
    from protect.model import Model
    from protect.opening import load
    from protect.sorting import sort_into

# Without ImageClassifier, which needs scikit-learn.
__all__ = ["Model", "Prediction", "Reading", "export", "fit", "inspect", "load", "read_tree", "sort_into"]
_HOMES = {
    "ImageClassifier": "estimator",
    "Model": "model",
    "Prediction": "classifier.prediction",
    "Reading": "hierarchy.reading",
    "export": "exporting",
    "fit": "fitting",
    "inspect": "inspecting",
    "load": "opening",
    "read_tree": "hierarchy.files",
    "sort_into": "sorting",
}


def __getattr__(name: str) -> Any:
    """Importing any subpackage runs this file, so nothing is loaded until it is asked for."""
    if name not in _HOMES:
        raise AttributeError(f"module 'protect' has no attribute {name!r}")
    return getattr(import_module(f"protect.{_HOMES[name]}"), name)

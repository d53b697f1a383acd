"""Find a model by folder and epoch, in this project's format or upstream's."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from protect.classifier.saved_model import DESCRIPTION_FILE, SavedModel
from protect.configs.defaults import TRAINING_ONLY
from protect.configs.merge import coerce
from protect.trainers.upstream import find_checkpoint

TWIN_SUFFIX = "_ProTeCt"
EPOCH_PREFIX = "epoch-"
PREPROCESSING_KEYS = {"INPUT.INTERPOLATION": "interpolation", "INPUT.PIXEL_MEAN": "mean", "INPUT.PIXEL_STD": "std"}


def epoch_folder(run: Path, epoch: int) -> Path:
    return run / f"{EPOCH_PREFIX}{epoch}"


def find_model(path: Path, epoch: int | None = None) -> SavedModel | Path:
    """A model of ours, or the file of an upstream checkpoint."""
    if not path.exists():
        raise FileNotFoundError(f"There is no model at {path}.")
    if epoch is not None and (epoch_folder(path, epoch) / DESCRIPTION_FILE).exists():
        path = epoch_folder(path, epoch)
    if not (path / DESCRIPTION_FILE).exists():
        return find_checkpoint(path, epoch)
    model = SavedModel.load(path)
    if epoch not in (None, model.epoch):
        raise ValueError(f"{path} holds the model of epoch {model.epoch}, not of epoch {epoch}.")
    return model


def model_digest(model: SavedModel | Path) -> str:
    if isinstance(model, SavedModel):
        return model.digest
    with model.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_training_only(key: str) -> bool:
    return key in TRAINING_ONLY or f"{key.rpartition('.')[0]}." in TRAINING_ONLY


def describe_for_evaluation(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the settings from the model to be evaluated, and refuse any that contradict it."""
    epoch = coerce("EVAL.LOAD_EPOCH", settings.get("EVAL.LOAD_EPOCH", -1), -1)
    model = find_model(Path(settings["EVAL.MODEL_DIR"]), None if epoch < 0 else epoch)
    if isinstance(model, Path):
        return {**settings, "EVAL.MODEL_SHA256": model_digest(model)}

    def meaning(key: str, value: Any) -> Any:
        return value.removesuffix(TWIN_SUFFIX) if key == "TRAINER.NAME" else coerce(key, value, saved[key])

    # The dataset may differ, as in cross-dataset evaluation. The backbone is checked by its weights, not its name.
    saved = {key: value for key, value in model.settings.items() if key not in ("DATASET.NAME", "MODEL.PRECISION")}
    trained_with = {key: value for key, value in saved.items() if _is_training_only(key)}
    compared = sorted(set(saved) & set(settings) - {"MODEL.BACKBONE.NAME", *trained_with})
    clashes = [f"{key} {saved[key]!r}" for key in compared if meaning(key, settings[key]) != meaning(key, saved[key])]
    if clashes:
        raise ValueError(f"{settings['EVAL.MODEL_DIR']} was trained with other settings: {', '.join(clashes)}.")
    preprocessing = {key: model.preprocessing[name] for key, name in PREPROCESSING_KEYS.items()}
    return {**preprocessing, **saved, **settings, **trained_with, "EVAL.MODEL_SHA256": model.digest}

"""The files of a run's folder, and how to tell a run's config from another file of that name."""

from pathlib import Path
from typing import Any

from protect.configs.defaults import DEFAULTS
from protect.configs.merge import read_settings

CONFIG_FILE, LOG_FILE, SHOTS_FILE = "config.yaml", "log.txt", "shots.csv"
METRICS_FILE, INPUTS_FILE, CHECKPOINT_FILE = "metrics.json", "inputs.json", "checkpoint.pt"
CURVES_FOLDER, CONFUSION_FILE = "tensorboard", "cmat.pt"
# A run records every key. Neither a recipe nor another program's config has all of these.
ALWAYS_RECORDED = {"OUTPUT_DIR", "SEED", "TRAINER.NAME", "EVAL.MODEL_SHA256"}


def recorded_settings(folder: Path) -> dict[str, Any]:
    """The settings of the run in a folder. They are empty where no run wrote its config there."""
    if not (folder / CONFIG_FILE).is_file():
        return {}
    try:
        settings = read_settings(folder / CONFIG_FILE)
    except (ValueError, FileNotFoundError):
        return {}
    # A key that is newer than the run had its general default there.
    return DEFAULTS | settings if settings.keys() >= ALWAYS_RECORDED else {}

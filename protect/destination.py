"""Where a model may be saved."""

from pathlib import Path

from protect.classifier.saved_model import DESCRIPTION_FILE, is_leftover
from protect.trainers.records import recorded_settings


def check_destination(path: Path, overwrite: bool) -> None:
    if recorded_settings(path):
        raise FileExistsError(f"{path} holds a training run, whose records describe its model. Choose another folder.")
    if (path / DESCRIPTION_FILE).exists():
        if not overwrite:
            raise FileExistsError(f"{path} already holds a model. Choose another folder, or replace it with --force.")
        if b'"format_version"' not in (path / DESCRIPTION_FILE).read_bytes():
            raise FileExistsError(f"{path / DESCRIPTION_FILE} is another program's. A model needs a folder of its own.")
    elif path.exists() and not (path.is_dir() and all(map(is_leftover, path.iterdir()))):
        raise FileExistsError(f"{path} exists and is no model. A model needs a folder of its own.")

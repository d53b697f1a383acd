"""File photos by their answers. Nothing is moved, overwritten or written outside the folder."""

import filecmp
import hashlib
import os
import re
import shutil
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from protect.classifier.prediction import Prediction

UNFAMILIAR, UNSURE = "_unfamiliar", "_unsure"
# What no file system takes, what would hide a folder or lead out of it, and what would pass for one of ours.
UNSAFE = re.compile(
    r'[<>:"/\\|?*\x00-\x1f\ud800-\udfff]|^[._]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).', re.IGNORECASE
)
LONGEST_NAME = 200  # bytes


def sort_into(predictions: Iterable[Prediction], folder: str | os.PathLike[str], link: bool = False) -> list[Path]:
    """Copy each photo, or link to it, in the folders of its answer's path. Returns where each now is."""
    return [file_photo(prediction, Path(folder), link) for prediction in predictions]


def check_apart(folder: Path, sources: Iterable[str]) -> None:
    for source in sources:
        if folder.resolve().is_relative_to(Path(source).resolve()):
            raise ValueError(f"{folder} is within {source}, so its photos would be sorted again. Choose one outside.")


def file_photo(prediction: Prediction, root: Path, link: bool) -> Path:
    """A photo that is there already is left, and another of its name gets a number."""
    if not prediction.image or not os.path.isfile(prediction.image):
        raise ValueError("Only images that came from files can be sorted.")
    names = list(map(folder_name, prediction.path)) or [UNSURE]
    source, folder = Path(prediction.image), root.joinpath(*(names if prediction.familiar else [UNFAMILIAR]))
    if not folder.resolve().is_relative_to(root.resolve()):
        raise ValueError(f"{folder} is a link that leads out of {root}.")
    folder.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        target = folder / (source.name if number == 1 else f"{source.stem} ({number}){source.suffix}")
        try:
            target.symlink_to(source.resolve()) if link else _copy(source, target)
            break
        except FileExistsError:
            if target.is_file() and filecmp.cmp(source, target, shallow=False):
                break
    return target


def folder_name(name: str) -> str:
    safe = UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", name)
    if len(encoded := safe.encode()) <= LONGEST_NAME:
        return safe
    return f"{encoded[:LONGEST_NAME].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}"


def _copy(source: Path, target: Path) -> None:
    target.touch(exist_ok=False)  # which claims the name, or fails
    try:
        shutil.copy2(source, target)
    except BaseException:
        target.unlink()
        raise

"""What is known of a backbone, remembered on disk: importing open_clip takes longer than a prediction does."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from protect.atomic import write_files
from protect.encoders.cache import cache_folder
from protect.version import VERSION

LAYOUT = 2  # raise it whenever `Facts` or what fills it changes


@dataclass(frozen=True)
class Facts:
    name: str  # a local folder's is its whole path
    file: str
    stamp: list[Any]
    architecture: dict[str, Any]
    weights_id: str
    preprocessing: dict[str, Any]
    dim: int
    logit_scale: float
    has_text: bool
    text_differences: list[str]  # from CLIP's own causal text tower
    image_prefix: str  # of the image tower's tensors
    vit: dict[str, Any] | None  # `VisionTransformer`'s settings, if it can run this tower
    is_verbatim: bool  # whether the file holds the image tower's tensors just as the model does


def local_folder(name: str) -> Path | None:
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    return folder.resolve() if (folder / "open_clip_config.json").is_file() else None


def stamp_of(name: str, file: str) -> list[Any]:
    """Changes when the weights do, or anything in a local backbone's folder."""
    folder = local_folder(name)
    files = filter(Path.is_file, sorted(folder.iterdir()) if folder else [Path(file)])
    return [[str(path), path.stat().st_size, path.stat().st_mtime_ns] for path in files]


def facts_of(name: str) -> Facts:
    key = json.dumps([name, str(local_folder(name)), LAYOUT, VERSION, version("open_clip_torch"), version("timm")])
    memo = cache_folder() / "backbones" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
    with suppress(OSError, ValueError, TypeError):
        known = Facts(**json.loads(memo.read_bytes()))
        if known.stamp == stamp_of(name, known.file):
            return known

    from protect.encoders.inspection import inspect_backbone

    text = json.dumps(asdict(inspect_backbone(name)))
    with suppress(OSError):
        write_files({memo: text})
    return Facts(**json.loads(text))

"""Frozen image features on disk, keyed by the tower's fingerprint and the image file's content."""

import hashlib
import os
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import torch
from torch import Tensor

from protect.encoders.image_files import read_bytes
from protect.encoders.pictures import read_ahead

if TYPE_CHECKING:
    from protect.encoders.backbone import Backbone

Item = TypeVar("Item")
# Raise it whenever the same file and fingerprint would give other features.
VERSION = 1


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "protect-clip"
    return Path(os.environ.get("PROTECT_CACHE") or default)


def cache_files() -> list[Path]:
    return sorted((cache_folder() / "features").glob("*.sqlite"))


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


class FeatureCache:
    """One SQLite file for each tower and kind of feature, so that processes can share it and be killed."""

    def __init__(self, backbone: "Backbone", kind: str, encode: Callable[[Tensor], Tensor]) -> None:
        self._backbone, self._encode = backbone, encode
        label = Path(backbone.name.replace("/", "-") if not os.path.isabs(backbone.name) else backbone.name).name
        name = f"{label.replace(':', '-')}-{kind}-v{VERSION}-{backbone.image_fingerprint[:20]}.sqlite"
        self.path = cache_folder() / "features" / name

    def stream(self, paths: Sequence[str], batch_size: int, workers: int) -> Iterator[Tensor]:
        """[image, feature] batches in order. Only images that are new to the cache are decoded and encoded."""
        looked_up = (entry for batch in batched(paths, batch_size) for entry in self._look_up(batch))
        for batch in batched(read_ahead(self._decode, looked_up, workers, 2 * batch_size), batch_size):
            rows = {key: found for key, found in batch if isinstance(found, bytes)}
            if new := {key: found for key, found in batch if isinstance(found, np.ndarray)}:
                images = self._backbone.preprocessing.normalize(list(new.values()), self._backbone.device)
                with torch.no_grad():
                    encoded = self._encode(images).float().cpu().numpy()
                computed = {key: row.tobytes() for key, row in zip(new, encoded, strict=True)}
                self._run("INSERT OR IGNORE INTO features VALUES (?, ?)", list(computed.items()))
                rows |= computed
            joined = bytearray().join(rows[key] for key, _ in batch)
            yield torch.frombuffer(joined, dtype=torch.float32).view(len(batch), -1).to(self._backbone.device)

    def _look_up(self, paths: list[str]) -> list[tuple[bytes, bytes | str]]:
        """Each file's key, with its stored features or else its path."""
        keys = [_key(read_bytes(path)) for path in paths]
        stored = dict(self._run("SELECT key, value FROM features WHERE key = ?", [(key,) for key in keys]))
        return [(key, stored.get(key, path)) for key, path in zip(keys, paths, strict=True)]

    def _decode(self, entry: tuple[bytes, bytes | str]) -> tuple[bytes, bytes | np.ndarray]:
        key, found = entry
        if isinstance(found, bytes):
            return key, found
        # Hashed again, so that the key is that of the decoded bytes even if the file has just been edited.
        content = read_bytes(found)
        return _key(content), self._backbone.preprocessing.pixels(found, content)

    def _run(self, statement: str, arguments: Sequence[tuple[bytes, ...]]) -> list[tuple[bytes, bytes]]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.path, timeout=120)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
                # SQLite reads a last page that was cut short as if it ended in zeros.
                if self.path.stat().st_size % database.execute("PRAGMA page_size").fetchone()[0]:
                    raise sqlite3.DatabaseError("it was cut short")
                return [row for values in arguments for row in database.execute(statement, values)]
        except sqlite3.OperationalError as error:
            raise OSError(f"Cannot use the feature cache {self.path}: {error}. PROTECT_CACHE moves it.") from error
        except sqlite3.DatabaseError as error:
            print(f"Starting the damaged feature cache {self.path} afresh: {error}", file=sys.stderr)
            self.path.unlink(missing_ok=True)
            return []


def _key(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()

"""Frozen features on disk, keyed by what made them and by the content that they were made from."""

import os
import re
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np

# Raise it whenever the same file and fingerprint would give other features.
VERSION = 2
MAX_VIEW_BYTES = 2e9  # of augmented views together, of which there is no end
GATHER_SECONDS = 1.0

Put = Callable[[Mapping[bytes, np.ndarray]], None]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "protect-clip"
    return Path(os.environ.get("PROTECT_CACHE") or default)


def cache_files() -> list[Path]:
    return sorted((cache_folder() / "features").glob("*.sqlite"))


class FeatureCache:
    """One SQLite file, so that processes can share it and be killed. Where it cannot be used, it is passed over."""

    def __init__(self, label: str, fingerprint: str) -> None:
        name = f"{re.sub(r'[^A-Za-z0-9.]+', '-', label)}-v{VERSION}-{fingerprint[:20]}.sqlite"
        self.path = cache_folder() / "features" / name
        self._has_warned = False

    def get(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        if not os.path.exists(self.path):
            return {}
        rows = self._run("SELECT key, value FROM features WHERE key = ?", [(key,) for key in keys])
        return {key: np.frombuffer(value, np.float32) for key, value in rows}

    def put(self, rows: Mapping[bytes, np.ndarray]) -> None:
        if rows and ("-views-" not in self.path.name or self._make_room_for_views()):
            self._run("INSERT OR IGNORE INTO features VALUES (?, ?)", [(k, row.tobytes()) for k, row in rows.items()])

    @contextmanager
    def gathering(self) -> Iterator[Put]:
        """A `put` for a stream of small batches. Each write waits for the disk, which takes longer than a GPU does."""
        waiting: dict[bytes, np.ndarray] = {}
        written = time.monotonic()

        def put(rows: Mapping[bytes, np.ndarray]) -> None:
            nonlocal written
            waiting.update(rows)
            if time.monotonic() - written >= GATHER_SECONDS:
                self.put(waiting)
                waiting.clear()
                written = time.monotonic()

        try:
            yield put
        finally:
            self.put(waiting)

    def _make_room_for_views(self) -> bool:
        """Other runs' views go first, oldest first. A run that fills it all alone keeps its earliest ones."""
        with suppress(OSError):
            files = {path: path.stat() for path in cache_files() if "-views-" in path.name}
            for path in sorted(files.keys() - {self.path}, key=lambda path: files[path].st_mtime):
                if sum(status.st_size for status in files.values()) >= MAX_VIEW_BYTES:
                    path.unlink()
                    del files[path]
            return sum(status.st_size for status in files.values()) < MAX_VIEW_BYTES
        return False

    def _run(self, statement: str, arguments: Sequence[tuple[bytes, ...]]) -> list[tuple[bytes, bytes]]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=120)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
                # SQLite reads a last page that was cut short as if it ended in zeros.
                if self.path.stat().st_size % database.execute("PRAGMA page_size").fetchone()[0]:
                    raise sqlite3.DatabaseError("it was cut short")
                return [row for values in arguments for row in database.execute(statement, values)]
        except (sqlite3.OperationalError, OSError) as error:
            self._warn(f"Going on without the feature cache {self.path}: {error}. PROTECT_CACHE moves it.")
        except sqlite3.DatabaseError as error:
            self._warn(f"Starting the damaged feature cache {self.path} afresh: {error}")
            with suppress(OSError):
                self.path.unlink()
        return []

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            print(message, file=sys.stderr)
        self._has_warned = True

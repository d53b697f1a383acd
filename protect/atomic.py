"""Files and folders that appear whole or not at all."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PARTIAL_PREFIX = ".partial-"


@contextmanager
def appearing(target: Path) -> Iterator[Path]:
    """A path to write a file or folder to, which becomes `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=PARTIAL_PREFIX) as scratch:
        partial = Path(scratch) / target.name
        yield partial
        if partial.is_file():
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(target)


def write_files(contents: Mapping[Path, bytes | str]) -> None:
    """No file is replaced until all are written, so a full disk leaves them as they were."""
    try:
        with ExitStack() as stack:
            for path, content in contents.items():
                encoded = content if isinstance(content, bytes) else content.encode(errors="surrogateescape")
                stack.enter_context(appearing(path)).write_bytes(encoded)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}. Whatever it held before is intact.") from error

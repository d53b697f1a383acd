"""Downloads and archives that appear whole or not at all."""

import hashlib
import shutil
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from protect.atomic import appearing

DRIVE_URL = "https://drive.google.com/uc?id={}"
TIMEOUT_SECONDS = 60
RETRIES = 2


@contextmanager
def sole_maker(target: Path) -> Iterator[bool]:
    """Wait for any other process that is making `target`, and yield whether it is still missing."""
    lock = target.with_name(f".{target.name}.lock")
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        yield not target.exists()
    with suppress(OSError):  # safe only now, when whoever holds it next finds the target
        lock.unlink()


def has_checksum(path: Path, checksum: str) -> bool:
    """`checksum` is `algorithm:hex digits`."""
    algorithm, expected = checksum.split(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected


def download(url: str, target: Path, checksum: str | None = None) -> None:
    """What arrives is kept in a hidden folder beside `target`, from which a dropped download goes on."""
    import gdown  # slow to import, and seldom needed

    arriving = target.with_name(f".{target.name}.download") / target.name
    try:
        with sole_maker(target) as is_missing:
            if not is_missing:
                return
            print(f"Downloading {url}", file=sys.stderr)
            arriving.parent.mkdir(exist_ok=True)
            quiet = not sys.stderr.isatty()
            gdown.download(
                url,
                str(arriving),
                quiet=quiet,
                use_cookies=False,
                resume=True,
                retries=RETRIES,
                timeout=TIMEOUT_SECONDS,
            )
            if checksum and not has_checksum(arriving, checksum):
                shutil.rmtree(arriving.parent)
                raise OSError("what arrived has the wrong checksum")
            arriving.replace(target)
            shutil.rmtree(arriving.parent)
    except (OSError, gdown.DownloadError) as error:
        cause = " ".join(str(error).split())  # Google Drive's reason comes after the first line
        raise OSError(
            f"Cannot download {target.name} ({cause}). "
            f"Repeat the command to go on, or fetch it from {url} and put it in {target.parent}."
        ) from error


def unpack(archive: Path, member: str, target: Path) -> None:
    """Move one folder of an archive to `target`. Entries that lead outside the archive are never written."""
    with sole_maker(target) as is_missing:
        if is_missing:
            with appearing(target) as partial:
                _extract(archive, member, partial.with_name("contents")).rename(partial)


def _extract(archive: Path, member: str, folder: Path) -> Path:
    try:
        if archive.suffix == ".zip":
            shutil.unpack_archive(archive, folder)
        else:
            shutil.unpack_archive(archive, folder, filter="data")
    except (tarfile.TarError, EOFError) as error:
        raise ValueError(f"Cannot unpack {archive}: {error}") from error
    if not (folder / member).is_dir():
        raise ValueError(f"{archive} has no folder {member}.")
    return folder / member

"""Downloads and archives that appear whole or not at all."""

import hashlib
import shutil
import sys
import tarfile
from pathlib import Path

from protect.atomic import appearing

DRIVE_URL = "https://drive.google.com/uc?id={}"
TIMEOUT_SECONDS = 60


def has_checksum(path: Path, checksum: str) -> bool:
    """`checksum` is `algorithm:hex digits`."""
    algorithm, expected = checksum.split(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected


def download(url: str, target: Path, checksum: str | None = None) -> None:
    import gdown  # slow to import, and seldom needed

    print(f"Downloading {url}", file=sys.stderr)
    try:
        with appearing(target) as partial:
            gdown.download(url, str(partial), quiet=not sys.stderr.isatty(), use_cookies=False, timeout=TIMEOUT_SECONDS)
            if checksum and not has_checksum(partial, checksum):
                raise OSError("what arrived has the wrong checksum")
    except (OSError, gdown.DownloadError) as error:
        cause = str(error).strip().splitlines()[0][:160]
        raise OSError(
            f"Cannot download {target.name} ({cause}). Fetch it from {url} and put it in {target.parent}."
        ) from error


def unpack(archive: Path, member: str, target: Path) -> None:
    """Move one folder of an archive to `target`. Entries that lead outside the archive are never written."""
    with appearing(target) as partial:
        contents = partial.with_name("contents")
        try:
            if archive.suffix == ".zip":
                shutil.unpack_archive(archive, contents)
            else:
                shutil.unpack_archive(archive, contents, filter="data")
        except (tarfile.TarError, EOFError) as error:
            raise ValueError(f"Cannot unpack {archive}: {error}") from error
        if not (contents / member).is_dir():
            raise ValueError(f"{archive} has no folder {member}.")
        (contents / member).rename(partial)

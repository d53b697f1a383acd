"""Large photos for random crops. Decoding a camera's file in every epoch would take as long as the tower does."""

import hashlib
import io

from PIL import Image, ImageOps

from protect.encoders.image_files import Picture, open_picture

LARGE_FILE_BYTES = 1_500_000
MOST_KEPT_BYTES = 500_000_000

_kept: dict[tuple[bytes, int], bytes] = {}


def open_for_crops(source: Picture, enough: int, content: bytes | None) -> Image.Image:
    """With sides of at least `enough`. A large file gives its small copy, kept or not, so that views never vary."""
    if content is None or len(content) < LARGE_FILE_BYTES:
        return open_picture(source, enough, content)
    key = hashlib.sha256(content).digest(), enough
    if (copy := _kept.get(key)) is None:
        image, file = open_picture(source, enough, content), io.BytesIO()
        small = ImageOps.cover(image, (enough, enough)) if min(image.size) > enough else image
        small.save(file, "JPEG", quality=95, subsampling=0, comment=b"")
        copy = file.getvalue()
        # Every epoch reads them all, so making room would only drop each before its next use.
        if sum(map(len, list(_kept.values()))) < MOST_KEPT_BYTES:
            _kept[key] = copy
    return open_picture(copy)

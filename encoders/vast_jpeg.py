"""Decode a phone's 200-megapixel JPEG at an eighth of its size.

`Image.open` refuses it unless a limit is raised for the whole process, although this takes little memory.
"""

import math
import struct
from typing import NamedTuple

from PIL import Image

SIGNATURE = b"\xff\xd8\xff"
FRAME_MARKERS, EXIF_MARKER = (0xFFC0, 0xFFC1, 0xFFC2), 0xFFE1
SCALE = 8


class Header(NamedTuple):
    size: tuple[int, int]
    exif: bytes


def read_header(content: bytes) -> Header:
    position, exif = 2, b""
    while True:
        marker, length = struct.unpack_from(">HH", content, position)
        body = content[position + 4 : position + 2 + length]
        if marker in FRAME_MARKERS:
            height, width = struct.unpack_from(">xHH", body)
            return Header((width, height), exif)
        if marker == EXIF_MARKER and body.startswith(b"Exif"):
            exif = exif or body
        position += 2 + length


def decode(content: bytes, header: Header) -> Image.Image:
    width, height = (math.ceil(side / SCALE) for side in header.size)
    image = Image.frombytes("RGB", (width, height), content, "jpeg", "RGB", "", SCALE, 0)
    image.info["exif"] = header.exif
    return image

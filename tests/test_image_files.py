"""Pictures as people have them."""

import io
import random

import numpy as np
import pytest
from PIL import Image, ImageOps

from protect.encoders.image_files import UnreadableImageError, open_picture
from tests.support import picture


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.JPG", Image.new("L", (8, 8), 100), (100, 100, 100)),
        ("palette.bmp", Image.new("RGB", (8, 8), (255, 0, 0)).convert("P"), (255, 0, 0)),
        ("cmyk.jpeg", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), (0, 255, 255)),
        ("deep.png", Image.fromarray(np.full((8, 8), 257 * 100, np.uint16)), (100, 100, 100)),
        ("deep.tiff", Image.fromarray(np.full((8, 8), 257 * 100, np.uint16)), (100, 100, 100)),
        ("float.tif", Image.new("F", (8, 8), 0.2), (51, 51, 51)),
        ("clear.webp", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), (255, 255, 255)),
        ("clear.png", Image.new("LA", (8, 8), (0, 0)), (255, 255, 255)),
    ],
)
def test_every_mode_keeps_its_colour(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    assert open_picture(tmp_path / name).getpixel((3, 3)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize("suffix", ["png", "tiff", "jpg"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(tmp_path, orientation, suffix):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    picture((9, 90, 200), 0).save(path, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
    assert upright.size == ((36, 40) if orientation > 4 else (40, 36))
    assert np.array_equal(open_picture(path), upright)


def test_a_photo_with_an_odd_exif_tag_is_still_turned():
    exif, file = Image.Exif(), io.BytesIO()
    exif.update({0x0112: 6, 0x010F: "a maker"})
    picture((9, 90, 200), 0).save(file, "jpeg", exif=exif)
    text_as_width = file.getvalue().replace(b"\x01\x0f\x00\x02", b"\x01\x00\x00\x02")
    assert text_as_width != file.getvalue()
    assert open_picture("odd.jpg", content=text_as_width).size == (36, 40)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "gif", "avif"])
def test_a_damaged_file_is_a_picture_or_is_named(kind):
    file, generator, refused = io.BytesIO(), random.Random(0), 0
    picture((9, 90, 200), 0).save(file, kind)
    for _ in range(200):
        content = bytearray(file.getvalue())
        content[generator.randrange(200)] = generator.randrange(256)
        try:
            assert open_picture("damaged", content=bytes(content)).mode == "RGB"
        except UnreadableImageError:
            refused += 1
    assert refused


def test_unreadable_and_outsized_images_are_named(tmp_path):
    picture((1, 2, 3), 0, (300, 300)).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:2000])
    (tmp_path / "text.png").write_text("no image")
    Image.new("L", (1, 5000)).save(tmp_path / "sliver.png")
    Image.new("1", (14_000, 14_000)).save(tmp_path / "vast.png")
    for name in ("cut.jpg", "text.png", "sliver.png", "vast.png", "absent.png"):
        with pytest.raises(UnreadableImageError, match=name):
            open_picture(tmp_path / name)

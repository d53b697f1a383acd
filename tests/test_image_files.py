"""Pictures as people have them."""

import io
import pickle
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from protect.encoders import small_copies
from protect.encoders.image_files import UnreadableImageError, open_picture, read_bytes
from protect.encoders.pictures import Augmentation, Preprocessing
from tests.support import FIXTURES, picture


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


def test_heic_is_read_upright_and_pillow_is_left_as_it_was():
    image = open_picture(FIXTURES / "turned.heic")  # red beside blue, to be turned clockwise
    assert image.size == (64, 96)
    assert image.getpixel((32, 10)) == pytest.approx((220, 30, 30), abs=8)
    assert "HEIF" not in Image.OPEN
    with pytest.raises(UnreadableImageError, match=r"cut\.heic"):
        open_picture("cut.heic", content=(FIXTURES / "turned.heic").read_bytes()[:-40])


RAMP = np.tile(np.linspace(0, 1, 64), (8, 1))


@pytest.mark.parametrize(
    "pixels",
    [
        (RAMP * 4095).astype(np.uint16),
        (RAMP * 65535).astype(np.uint16),
        (RAMP * 900 + 29_000).astype(np.uint16),
        (RAMP * 255).astype(np.int32),
        (RAMP * 2e9).astype(np.int32),
        (RAMP * 3000 - 1000).astype(np.int32),
        (RAMP * 1.5).astype(np.float32),
        (RAMP * 1e-4).astype(np.float32),
        (RAMP * 30 + 280).astype(np.float32),
        np.where(RAMP == 0, np.nan, RAMP).astype(np.float32),
    ],
)
def test_deep_tiffs_keep_their_contrast(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "deep.tif")
    assert np.asarray(open_picture(tmp_path / "deep.tif"))[..., 0] == pytest.approx(RAMP * 255, abs=1)


def colour_tiff(pixels, order, deflated):
    """Pillow cannot write 16-bit colour."""
    data = pixels.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflated else data
    tags = {256: 64, 257: 8, 258: 16, 259: 8 if deflated else 1, 262: 2, 273: 122, 277: 3, 278: 8, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHxx", tag, 3, 1, value) for tag, value in tags.items())
    return (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 9) + entries + bytes(4) + data


@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("deflated", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_deep_colour_keeps_its_contrast(order, deflated, white):
    colours = np.stack([RAMP, 1 - RAMP, RAMP / 2], -1)
    image = open_picture(colour_tiff(colours * white, order, deflated))
    assert np.asarray(image) == pytest.approx(colours * 255, abs=1)


def test_bytes_and_open_files(tmp_path):
    picture((9, 90, 200), 0).save(path := tmp_path / "a.png")
    with path.open("rb") as file:
        for source in (path.read_bytes(), io.BytesIO(path.read_bytes()), file, file):
            assert np.array_equal(open_picture(source), open_picture(path))
            assert read_bytes(source) == path.read_bytes()
    with path.open() as text, pytest.raises(UnreadableImageError, match=r"a\.png.*'rb'"):
        open_picture(text)


def test_the_error_survives_pickling():
    with pytest.raises(UnreadableImageError) as caught:
        open_picture(b"no image")
    again = pickle.loads(pickle.dumps(caught.value))
    assert str(again) == "Cannot read the image in memory: it is in no known image format"


def test_a_large_picture_is_reduced_and_looks_the_same():
    large = Image.linear_gradient("L").resize((6001, 4501))
    reduced = open_picture(large)
    assert reduced.size == (3001, 2251)
    assert np.array_equal(reduced.getchannel(0), large.reduce(2))


def test_a_large_photo_is_decoded_once_and_its_views_do_not_depend_on_that(monkeypatch):
    grain = np.random.default_rng(0).integers(0, 24, (1500, 2000, 3), dtype=np.uint8)
    shapes = Image.fromarray(grain[:6, :8] * 9).resize((2000, 1500), Image.Resampling.BICUBIC)
    Image.fromarray(np.asarray(shapes).clip(max=230) + grain).save(file := io.BytesIO(), "PNG")
    preprocessing, opened = Preprocessing((32, 32), (0, 0, 0), (1, 1, 1), "bicubic", "shortest", 0), []

    def views(least_area=0.08):
        crops = Augmentation((least_area, 1.0))
        return np.stack([preprocessing.augmented_pixels("", crops, seed, file.getvalue()) for seed in "abc"])

    monkeypatch.setattr(small_copies, "open_picture", lambda *given: opened.append(given[0]) or open_picture(*given))
    monkeypatch.setattr(small_copies, "_kept", {})
    kept = views()
    assert opened.count("") == 1
    monkeypatch.setattr(small_copies, "_kept", {})
    monkeypatch.setattr(small_copies, "MOST_KEPT_BYTES", 0)
    assert (views() == kept).all()
    assert opened.count("") == 4
    whole = views(1.0)
    monkeypatch.setattr(small_copies, "LARGE_FILE_BYTES", 1e9)
    assert np.abs(views(1.0).astype(int) - whole).mean() < 2

"""Input past a stated limit is refused, in a process that is capped in memory and time."""

import sys

from PIL import Image

from tests.support import run

CAPPED = """
import resource, sys
from protect.cli import main
from protect.encoders.image_files import open_picture
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for name in sys.argv[1:]:
    main(["tree", "show", name])
try:
    open_picture("vast.png")
except ValueError as error:
    print(error, file=sys.stderr)
"""


def test_each_limit(tmp_path):
    with (tmp_path / "large.csv").open("wb") as sparse:
        sparse.truncate(2**33)
    (tmp_path / "many.txt").write_text("".join(f"{i}/{i}a/{i}b/{i}c/{i}d\n" for i in range(100_001)))
    (tmp_path / "wide.csv").write_text("a," * 50_000 + "\n" + "b,c\n" * 50_000)
    (tmp_path / "deep.txt").write_text("a/" * 100_000)
    (tmp_path / "long.txt").write_text("a" * 10_000_000)
    (tmp_path / "values.json").write_text("[" + "[]," * 30_000_000 + "[]]")
    (tmp_path / "cells.csv").write_text(("a" + "," * 498 + "b\n") * 30_000)
    Image.new("1", (30_000, 30_000)).save(tmp_path / "vast.png")
    causes = {
        "large.csv": "more than 100 MB",
        "many.txt": "more than 500,000 nodes",
        "wide.csv": "more than 500 columns",
        "deep.txt": "more than 100 levels",
        "long.txt": "over 1,000,000 characters",
        "values.json": "more than 4,000,000 values",
        "cells.csv": "more than 8,000,000 cells",
    }
    messages = run(sys.executable, "-c", CAPPED, *causes, cwd=tmp_path).stderr.splitlines()
    for message, cause in zip(messages[-8:], [*causes.values(), "exceeds limit"], strict=True):
        assert cause in message


DECODED = """
import sys
from concurrent.futures import ThreadPoolExecutor
from PIL import Image
from protect.encoders.image_files import open_picture
limit = Image.MAX_IMAGE_PIXELS
pictures = list(ThreadPoolExecutor(8).map(lambda name: open_picture(name, 448), sys.argv[1:]))
assert Image.MAX_IMAGE_PIXELS == limit
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(*pictures[0].size, *pictures[0].getpixel((5, 5)), int(peak.split()[1]) >> 10)
"""


def decoded(*names, cwd):
    *facts, megabytes = map(int, run(sys.executable, "-c", DECODED, *names, cwd=cwd).stdout.split())
    return facts, megabytes


def test_large_pictures_take_turns(tmp_path):
    Image.new("RGBA", (7000, 7000), (9, 90, 200, 255)).save(tmp_path / "large.png", compress_level=1)
    facts, megabytes = decoded(*["large.png"] * 8, cwd=tmp_path)
    assert facts == [2334, 2334, 9, 90, 200]
    assert megabytes < 800  # all eight, decoded at once, take over 1,500


def test_a_200_megapixel_jpeg_is_read_upright_in_little_memory(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (16_320, 12_240), 100).save(tmp_path / "phone.jpg", exif=exif)
    facts, megabytes = decoded("phone.jpg", cwd=tmp_path)
    assert facts == [1530, 2040, 100, 100, 100]
    assert megabytes < 150

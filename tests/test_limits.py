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
    (tmp_path / "deep.txt").write_text("a/" * 1_000_000)
    (tmp_path / "long.txt").write_text("a" * 10_000_000)
    Image.new("1", (30_000, 30_000)).save(tmp_path / "vast.png")
    causes = {
        "large.csv": "more than 200 MB",
        "many.txt": "more than 500,000 nodes",
        "wide.csv": "more than 500 columns",
        "deep.txt": "more than 100 levels",
        "long.txt": "over 300 characters",
    }
    messages = run(sys.executable, "-c", CAPPED, *causes, cwd=tmp_path).stderr.splitlines()
    for message, cause in zip(messages[-6:], [*causes.values(), "exceeds limit"], strict=True):
        assert cause in message

"""Self-contained HTML pages, with their thumbnails inside."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from PIL import ImageOps

from protect.atomic import write_files
from protect.encoders.image_files import Picture, open_picture

THUMBNAIL_SIDE = 112
SIGNATURE = b'<meta name="generator" content="protect-clip">'


def check_report_path(path: Path) -> None:
    """An earlier report may be replaced, and nothing else."""
    if path.exists() and (path.is_dir() or SIGNATURE not in path.read_bytes()[:500]):
        raise FileExistsError(f"{path} exists and is not a report. Choose another name.")


def thumbnail(picture: Picture) -> str:
    content, size = io.BytesIO(), (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    ImageOps.fit(open_picture(picture, THUMBNAIL_SIDE), size).save(content, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def _with_code(text: str) -> Markup:
    """What is between backticks is set as code, and all of it stays text."""
    parts = text.split("`")
    return Markup().join(Markup("<code>{}</code>").format(part) if i % 2 else part for i, part in enumerate(parts))


def write_page(template: str, path: Path, **values: Any) -> None:
    check_report_path(path)
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["with_code"] = _with_code
    write_files({path: environment.get_template(template).render(values).encode(errors="backslashreplace")})

"""An assessment as one self-contained HTML page."""

import base64
import io
import math
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import ImageOps

from protect.assessment import Assessment
from protect.atomic import write_files
from protect.encoders.image_files import open_picture
from protect.findings import headline, warnings_of

CONFUSIONS, THUMBNAILS_EACH, THUMBNAIL_SIDE = 12, 6, 96
SIGNATURE = b'<meta name="generator" content="protect-clip">'


def check_report_path(path: Path) -> None:
    """An earlier report may be replaced, and nothing else."""
    if path.exists() and (path.is_dir() or SIGNATURE not in path.read_bytes()[:500]):
        raise FileExistsError(f"{path} exists and is not a report. Choose another name.")


def _thumbnail(path: str) -> str:
    content = io.BytesIO()
    ImageOps.fit(open_picture(path, THUMBNAIL_SIDE), (THUMBNAIL_SIDE, THUMBNAIL_SIDE)).save(content, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def _confusions(assessment: Assessment) -> list[dict[str, Any]]:
    tree = assessment.mistakes.tree
    return [
        {
            "actual": tree.path(actual),
            "answer": tree.path(answer),
            "count": len(images),
            "severity": int(assessment.mistakes.severities[images[0]]),
            "thumbnails": [
                (Path(assessment.paths[image]).name, _thumbnail(assessment.paths[image]))
                for image in images[:THUMBNAILS_EACH]
            ],
        }
        for actual, answer, images in assessment.mistakes.worst_confusions(CONFUSIONS)
    ]


def write_report(assessment: Assessment, path: Path) -> None:
    check_report_path(path)
    metrics, baseline = assessment.metrics, assessment.zero_shot_mistakes
    images, accuracies = assessment.mistakes.by_node()
    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.get_template("report.html").render(
        metrics=metrics,
        settings=assessment.settings,
        headline=headline(metrics),
        warnings=warnings_of(metrics),
        tree=assessment.mistakes.tree,
        images=images,
        accuracies=accuracies,
        zero_shot_accuracies=baseline and baseline.by_node()[1],
        zero_shot_by_depth=baseline and baseline.by_depth(),
        lowest_accuracy=min(90, 10 * math.floor(min(point["accuracy"] for point in metrics["hedging"]) / 10)),
        confusions=_confusions(assessment),
    )
    write_files({path: page.encode(errors="backslashreplace")})

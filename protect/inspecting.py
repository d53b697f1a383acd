"""Check a user's labelled images before anything is fitted on them."""

import os
from pathlib import Path
from typing import Any

from protect.classifier.inputs import pictures_in
from protect.classifier.inspection import Inspection, Inspector
from protect.classifier.names import NameReader
from protect.classifier.preset import Recipe
from protect.classifier.tower import Tower, open_backbones
from protect.console import say, speaking_aside
from protect.datasets.base import Datum, is_image
from protect.datasets.own import place_in_tree, understood
from protect.encoders.hardware import named_device
from protect.fitting import DEFAULT_BACKBONE, PRESET_PRECISION
from protect.guest import on_our_terms
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import Tree
from protect.labelled import BATCH_SIZE, PathLike, encode_photos, labelled_from, taxonomy_of
from protect.pages import check_report_path, thumbnail, write_page
from protect.problems import sections_of

MOST_SHOWN = 60  # findings of each kind, in the report


@on_our_terms()
@speaking_aside()
def inspect(
    images: Any,
    tree: PathLike | Tree | None = None,
    *,
    against: Any = None,
    report: PathLike | None = None,
    backbone: str | None = None,
    device: str = "auto",
    batch_size: int = BATCH_SIZE,
    reading: Reading | None = None,
) -> Inspection:
    """Find misfiled photos, copies, bursts, outliers, and classes that are thin or alike. No file is changed.

    `against` is a list file, or images as `predict` takes them, that should share no photo with `images`.
    """
    if batch_size < 1:
        raise ValueError("The batch size counts from 1.")
    if report:
        check_report_path(Path(report))
    labelled = labelled_from(images, reading)
    taxonomy = taxonomy_of(labelled, tree, reading)
    items = place_in_tree(labelled, taxonomy, reading)
    tower = Tower(open_backbones(backbone or DEFAULT_BACKBONE, PRESET_PRECISION, named_device(device)))
    other_items = [] if against is None else _without_labels(against, tower, reading)
    say(f"Read {understood(labelled, taxonomy)}")

    recipe = Recipe(NameReader(tower.backbones[0]))
    recipe.reader.prompts(taxonomy)  # a name that is too long must not end the call after hours
    photos = encode_photos(tower, items, taxonomy, batch_size, reading)
    others = encode_photos(tower, other_items, taxonomy, batch_size, reading) if other_items else None
    inspection = Inspector(photos, taxonomy, tower.layout, recipe.learner).inspect(others)
    if report:
        picture_at = {item.impath: item.picture for item in (*items, *other_items)}
        page = {"images": inspection.images, "sections": sections_of(inspection), "most": MOST_SHOWN}
        write_page("inspection.html", Path(report), thumbnail=lambda path: thumbnail(picture_at[path]), **page)
    return inspection


def _without_labels(images: Any, tower: Tower, reading: Reading | None) -> list[Datum]:
    if isinstance(images, str | os.PathLike) and not os.path.isdir(images) and not is_image(Path(images).name):
        images = [image.path for image in labelled_from(images, reading)]
    pictures = pictures_in(images, tower.backbones[0].preprocessing)
    return [
        Datum(picture if isinstance(picture, str) else f"<other {index}>", 0, held=picture)
        for index, picture in enumerate(pictures)
    ]

"""Labelled images that a caller holds: pairs, a pandas table or a Hugging Face dataset. Neither library is imported."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from protect.classifier.inputs import one_picture
from protect.classifier.tables import Table, table_of
from protect.datasets.base import Labelled, is_image
from protect.datasets.lists import GROUP, LABEL_HEADINGS
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import levels_in

Row = tuple[Any, Any, Any]  # an image, its label and its group
FORMS = "a folder, a list file, pairs such as zip(images, labels), a pandas table or a Hugging Face dataset"


def read_in_memory(source: Any, reading: Reading) -> list[Labelled]:
    rows = _table_rows(table, reading) if (table := table_of(source)) else _pairs(source)
    labelled = []
    for index, (image, label, group) in enumerate(rows):
        place, group = f"row {index}", _text(group)
        if not (names := names_in(label)):
            raise ValueError(f"{place}: the image has no label.")
        if isinstance(image, str | os.PathLike):
            path = os.path.join(reading.image_folder or "", os.path.expanduser(image))
            labelled.append(Labelled(path, names, place, group))
        else:
            labelled.append(Labelled(f"<{place}>", names, place, group, one_picture(image, place)))
    if not labelled:
        raise ValueError("There are no images in what was given.")
    return labelled


def names_in(label: Any) -> tuple[str, ...]:
    """A label is a name, a number, `A > B`, or a tuple of the levels."""
    levels = map(_text, label) if isinstance(label, tuple) else levels_in(_text(label))
    return tuple(filter(None, levels))


def _text(value: Any) -> str:
    if getattr(value, "ndim", None) == 0:  # NumPy's and PyTorch's scalars
        value = value.item()
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, Real) and not isinstance(value, bool) and value == round(value):
        return str(round(value))  # pandas turns a column of integers with a gap into floats
    if not isinstance(value, str | Real):
        raise TypeError(f"A label is one name or number, not a {type(value).__name__}. Labelled images are {FORMS}.")
    return str(value).strip()


def _pairs(source: Any) -> Iterator[Row]:
    """Numbers index `classes`, where the source has them as torchvision's datasets do."""
    if isinstance(source, Mapping) or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        advice = f" Give one of its parts: {', '.join(map(str, source))}." if isinstance(source, Mapping) else ""
        raise TypeError(f"Labelled images are {FORMS}, not a {type(source).__name__}.{advice}")
    classes = getattr(source, "classes", None)
    for pair in source:
        if not (isinstance(pair, tuple | list) and len(pair) == 2) or is_image(str(pair[1])):
            raise TypeError(f"Each image needs a label. Labelled images are {FORMS}.")
        image, label = pair
        yield image, classes[label] if classes and isinstance(label, Integral) else label, None


def _table_rows(table: Table, reading: Reading) -> Iterator[Row]:
    images = table.image_column(reading.path)
    others = [column for column in table.columns if column != images]
    group = table.named(reading.group) if reading.group else next(iter(table.matching(others, [GROUP])), None)
    labels: Sequence[Any]
    if reading.ranks and not reading.label and all(rank in table.columns for rank in reading.ranks):
        labels = list(zip(*map(table.values, reading.ranks), strict=True))
    else:
        label = table.named(reading.label) if reading.label else _label_column(table, others, group)
        labels, group = table.values(label), None if group == label else group
    groups = [None] * len(labels) if group is None else table.values(group)
    return zip(table.images(images), labels, groups, strict=True)


def _label_column(table: Table, others: list[str], group: str | None) -> str:
    found = table.matching(others, LABEL_HEADINGS) or [column for column in others if column != group] or others
    if len(found) != 1:
        raise ValueError(f"Cannot tell which column holds the labels{table.choices}. Give reading=Reading(label=…).")
    return found[0]

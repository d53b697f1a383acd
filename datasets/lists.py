"""Images in a list, with a record of path and label for each."""

import os
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from protect.datasets.base import Labelled, is_image
from protect.datasets.folders import SPLIT, classes_of
from protect.hierarchy.files.cells import Row, read_rows, tidy_rows
from protect.hierarchy.files.documents import DOCUMENTS
from protect.hierarchy.files.ranks import paths_in
from protect.hierarchy.files.records import Field, Records, find_header, items_of, records_of
from protect.hierarchy.files.sources import read_records
from protect.hierarchy.files.vocabulary import IMAGE_FILE, PARENT, TEXT, all_are, plain_id
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import PATH_SEPARATOR, levels_in, name_key

# Of these, the first that a list has is its label.
LABEL_HEADINGS = [re.compile(keys) for keys in ("labels?", "class|classname|category|species", "taxon", "name")]
GROUP = re.compile("group")
FOLDERS = "folders"  # as a label's field: the folders in each path
ONE_HOT = re.compile(r"[01](\.0)?")
PATH_THEN_LABEL = re.compile(rf"(?P<path>.*{IMAGE_FILE.pattern.removesuffix('$')}) +(?P<label>\S.*)", re.IGNORECASE)


def read_list(file: Path, reading: Reading) -> list[Labelled]:
    records = _records(file, reading)
    paths = _path_field(records, reading)
    others = [field for field in records.fields if field is not paths and (any(field.values) or _is_label(field))]
    groups = next(iter(records.choices(reading.group, GROUP)), None)
    if not reading.group and (others == [groups] or (groups and records.get(reading.label or "") is groups)):
        groups = None  # it is the label
    labels = _labels(records, paths, [field for field in others if field is not groups], reading)

    _refuse_mixed_splits(records, [field for field in others if field is not groups])
    images: dict[str, Labelled] = {}
    for row, (path, names) in enumerate(zip(_locate(records, paths, reading), labels, strict=True)):
        if not names:
            raise ValueError(f"{records.place(row)}: the row has no label.")
        if path is None:
            continue
        image = images.setdefault(path, Labelled(path, names, records.place(row), groups.values[row] if groups else ""))
        if list(map(name_key, image.names)) != list(map(name_key, names)):
            label = PATH_SEPARATOR.join(names)
            raise ValueError(
                f"{records.place(row)}: {paths.values[row]} has a second label, {label!r}, after {image.place}."
            )
    return list(images.values())


def _refuse_mixed_splits(records: Records, fields: Sequence[Field]) -> None:
    """Read whole, such a list would train on its test set."""
    for field in fields if len(fields) > 1 else ():
        values = sorted(set(map(name_key, set(field.values))))
        if len(values) > 1 and all(map(SPLIT.fullmatch, values)):
            raise ValueError(
                f"{records.file} mixes {' and '.join(values)} images. Keep the rows of one of them, "
                "or delete that column to use them all."
            )


def is_list(file: Path, reading: Reading) -> bool:
    """Whether a file that may be a tree or a list is a list. A tree may have a picture for each class."""
    if reading.path or reading.label or reading.image_folder:
        return True
    if reading.tree_fields:
        return False
    try:
        records = _records(file, reading, at_most=200)
    except ValueError:
        return False  # reading it as a tree names the cause
    if not len(records) or records.nesting or records.choices(None, PARENT):
        return False
    if paths := _image_fields(records):
        return len(records.fields) <= 3 or os.path.isfile(_joined(file.parent, paths[0].values[0]))
    first = records.fields[0]
    return len(records.fields) > 1 and first.key.endswith("id") and bool(_folder_option(records, first.values[0]))


def _records(file: Path, reading: Reading, at_most: int | None = None) -> Records:
    of_list = Reading(path=reading.path, label=reading.label, group=reading.group)
    if file.suffix.lower() in DOCUMENTS:
        return read_records(file, of_list)
    rows = read_rows(file, at_most)
    if len(rows[0].cells) == 1 and all(PATH_THEN_LABEL.fullmatch(row.cells[0]) for row in rows):
        rows = tidy_rows(file, map(_split_at_space, rows))
    # The header, and any title, are the rows before the first that names an image.
    first = next((index for index, row in enumerate(rows) if any(map(_names_image, row.cells))), None)
    if first is None:
        return records_of(rows, find_header(rows, of_list.fields))
    header = find_header(rows[:first], of_list.fields) if first else None
    return records_of(rows, first - 1 if first and header is None else header)


def _split_at_space(row: Row) -> tuple[int, list[str]]:
    return row.line, PATH_THEN_LABEL.sub("\\g<path>\0\\g<label>", row.cells[0]).split("\0")


def _names_image(cell: str) -> bool:
    return is_image(cell.replace("\\", "/").rpartition("/")[2])


def _image_fields(records: Records) -> list[Field]:
    found = [field for field in records.fields if _names_image(next(filter(None, field.values), ""))]
    return sorted(found, key=lambda field: "://" in field.values[0])


def _path_field(records: Records, reading: Reading) -> Field:
    if not len(records):
        raise ValueError(f"{records.file} names no image files. It should have a row of path and label for each.")
    if reading.path:
        return records.require(reading.path)
    if found := _image_fields(records):
        return found[0]
    likeliest = max(records.fields, key=lambda field: field.variety)
    options = ["--path-field", likeliest, *_folder_option(records, likeliest.values[0])]
    raise records.unclear("no field names image files with their suffix", *options)


def _is_label(field: Field) -> bool:
    return bool(LABEL_HEADINGS[0].fullmatch(field.key))


def _labels(records: Records, paths: Field, others: Sequence[Field], reading: Reading) -> Sequence[tuple[str, ...]]:
    ranks = [field for field in map(records.get, reading.ranks) if field]
    if reading.label == FOLDERS and not records.get(FOLDERS):
        return _folder_labels(records, paths)
    if reading.label:
        return _cell_labels(records, records.require(reading.label))
    # Ranks given by number are the tree file's.
    if ranks and len(ranks) == len(reading.ranks) and not any(map(str.isdigit, reading.ranks)):
        return [tuple(path) for path in paths_in(records, ranks)]
    if not others:
        return _folder_labels(records, paths)

    headed = ([field for field in others if heading.fullmatch(field.key)] for heading in LABEL_HEADINGS)
    candidates = next(filter(None, headed), [])
    if not candidates and len(others) > 1 and all(f.heading and all_are(ONE_HOT, f.values) for f in others):
        return _one_hot_labels(records, others)
    candidates = candidates or list(others)
    label = candidates[0]
    if len(candidates) > 1 or TEXT.fullmatch(label.key) or label.key == "caption":
        worded = [field for field in candidates if field.has_words]
        likeliest = max(worded, key=lambda field: field.variety) if worded else label
        in_folders = not worded and "/" in paths.values[0].replace("\\", "/")
        raise records.unclear(
            "cannot tell which field holds the labels", "--label-field", FOLDERS if in_folders else likeliest
        )
    if label.has_codes and not reading.names:
        for field in others:
            if field.has_words and field.determines(label) and label.determines(field):
                problem = f"{str(label)!r} holds ids, which {str(field)!r} seems to name"
                raise records.unclear(problem, "--label-field", field)
    return _cell_labels(records, label)


def _cell_labels(records: Records, field: Field) -> list[tuple[str, ...]]:
    @cache
    def names_in(value: str) -> tuple[str, ...]:
        return tuple(levels_in(value)) if value else ()

    if not field.has_lists:
        return list(map(names_in, field.values))
    if several := [row for row, value in enumerate(field.values) if len(items_of(value)) > 1]:
        raise ValueError(f"{records.place(several[0])}: the image has several labels, where it can have one.")
    return [names_in("".join(items_of(value))) for value in field.values]


def _one_hot_labels(records: Records, classes: Sequence[Field]) -> list[tuple[str, ...]]:
    labels = []
    for row in range(len(records)):
        marked = tuple(field.heading for field in classes if plain_id(field.values[row]) == "1")
        if len(marked) > 1:
            raise ValueError(f"{records.place(row)}: the image has several labels, {' and '.join(marked)}.")
        labels.append(marked)
    return labels


def _folder_labels(records: Records, paths: Field) -> list[tuple[str, ...]]:
    """Without the folders that all share, such as `train`."""
    folders = [tuple(value.replace("\\", "/").split("/")[:-1]) for value in paths.values]
    distinct = dict.fromkeys(folders)
    if len(distinct) == 1:
        raise ValueError(f"{records.file} has no labels, and its images are all in one folder.")
    first, depth = folders[0], min(map(len, distinct))
    shared = next((level for level in range(depth) if any(names[level] != first[level] for names in distinct)), depth)
    shared = max(min(shared, depth - 1), 0)
    classes = classes_of([names[shared:] for names in distinct], records.file.parent.joinpath(*first[:shared]))
    return [classes[names[shared:]] for names in folders]


def _joined(folder: str | os.PathLike[str], name: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(name.replace("\\", "/"))))


class _Finder:
    """Finds an image by its path, with or without the suffix."""

    def __init__(self) -> None:
        self._stems: dict[str, dict[str, list[str]]] = {}

    def __call__(self, path: str) -> list[str]:
        if os.path.isfile(path):
            return [path]
        folder, stem = os.path.split(path)
        if folder not in self._stems:
            self._stems[folder] = defaultdict(list)
            for name in filter(is_image, sorted(os.listdir(folder or ".")) if os.path.isdir(folder or ".") else ()):
                self._stems[folder][os.path.splitext(name)[0]].append(os.path.join(folder, name))
        return self._stems[folder].get(stem, [])


def _locate(records: Records, paths: Field, reading: Reading) -> list[str | None]:
    """Each record's file, or None where it is missing and may be passed over."""
    folder, find = reading.image_folder or records.file.parent, _Finder()
    located: list[str | None] = []
    for row, name in enumerate(paths.values):
        if not name:
            raise ValueError(f"{records.place(row)}: the row has no path.")
        found = find(_joined(folder, name))
        if len(found) > 1:
            raise ValueError(f"{records.place(row)}: {name} may be {' or '.join(found)}.")
        located.append(found[0] if found else None)
    for row in (row for row, path in enumerate(located) if path is None):
        problem = f"{records.place(row)}: there is no image {_joined(folder, paths.values[row])}."
        if reading.skip_unreadable and any(located):
            print(f"Passed over {problem}", file=sys.stderr)
        elif any(located):
            raise FileNotFoundError(f"{problem} To pass over such images, add --skip-unreadable.")
        else:
            option = shlex.join(_folder_option(records, paths.values[row])) or "--image-folder FOLDER"
            raise FileNotFoundError(f"{problem} Paths start from {folder}. To start them elsewhere, add {option}")
    return located


def _folder_option(records: Records, name: str) -> list[str]:
    """Points to a folder beside the list that has this image, first to one named as the list is."""
    beside = sorted(filter(os.path.isdir, records.file.parent.iterdir()), key=lambda f: f.name != records.file.stem)
    folder = next((folder for folder in beside if _Finder()(_joined(folder, name))), None)
    return ["--image-folder", str(folder)] if folder else []

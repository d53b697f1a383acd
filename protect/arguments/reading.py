"""The options that say what is what in a tree file or a list of images."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from protect.hierarchy.reading import Reading

FIELDS = {
    "id": "a node's id",
    "parent": "the id or name of a node's parent",
    "children": "a node's children, or their ids",
    "name": "a node's name",
    "text": "a node's prompt text",
    "path": "an image's file",
    "label": "an image's class",
    "group": "what the photos of one burst or visit share",
}
PREFIX = "reading_"  # keeps these apart from a command's own arguments


def add_reading_options(parser: ArgumentParser, skipping: bool = True) -> None:
    """`skipping` is for the commands that open labelled images."""
    group = parser.add_argument_group("reading files", "A FIELD is a heading, a key, or a column's number from 1.")

    def add(flag: str, key: str, summary: str, **options: object) -> None:
        group.add_argument(flag, dest=PREFIX + key, help=summary, **options)  # type: ignore[arg-type]

    for key, summary in FIELDS.items():
        add(f"--{key}-field", key, summary, metavar="FIELD")
    add("--ranks", "ranks", "the fields that are levels, coarsest first", nargs="+", metavar="FIELD")
    add("--names", "names", "a file of ids and names, where the classes are ids", metavar="FILE")
    add("--image-folder", "image_folder", "where a list's paths start, if not in its own folder", metavar="FOLDER")
    if skipping:
        add("--skip-unknown", "skip_unknown", "pass over images whose class is not in the tree", action="store_true")
        add("--skip-unreadable", "skip_unreadable", "pass over images that cannot be read", action="store_true")


def reading_from(namespace: Namespace) -> Reading:
    given = {field.name: getattr(namespace, PREFIX + field.name, None) for field in fields(Reading)}
    return Reading(**{key: value for key, value in given.items() if value})

"""The arguments of `protect tree`."""

from pathlib import Path
from typing import Any

from protect.arguments.common import add_force, positive
from protect.arguments.reading import add_reading_options


def add_commands(add: Any) -> None:
    tree = add("tree", None, "show, build or convert a taxonomy").add_subparsers(required=True, metavar="ACTION")
    show = add("show", "tree_commands:show", "draw a tree", tree)
    show.add_argument("source", help="a tree file, nested image folders, a list of images or a saved model")
    show.add_argument("--depth", type=positive, metavar="N")
    build = add("build", "tree_commands:build", "make a tree over class names or wnids with WordNet", tree)
    build.add_argument("source", nargs="?", help="a folder of class folders, or a file with a class a line")
    build.add_argument("--dataset", metavar="NAME", help="take a benchmark dataset's classes instead")
    build.add_argument("--root", default="data", help="the folder that holds the datasets")
    build.add_argument("--out", type=Path, metavar="FILE", help="the tree file to write; without it, it is drawn")
    build.add_argument("--senses", type=Path, metavar="FILE.csv", help="senses to keep to; written if it is new")
    add_force(build)
    convert = add("convert", "tree_commands:convert", "rewrite a tree in another format", tree)
    convert.add_argument("source")
    convert.add_argument("out", type=Path, help="ends in .txt, .csv, .tsv, .xlsx, .json or .yaml")
    add_force(convert)
    for command in (show, build, convert):
        add_reading_options(command, skipping=False)

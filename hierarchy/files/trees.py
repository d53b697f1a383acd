"""Read a tree file."""

import os
from pathlib import Path

from protect.hierarchy.building import TreeBuilder
from protect.hierarchy.files.sources import names_of, read_records
from protect.hierarchy.files.tree_records import add_records
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import Tree


def read_tree(path: str | os.PathLike[str], reading: Reading | None = None) -> Tree:
    """`reading` says what is what, for a file that does not make it plain."""
    reading, builder = reading or Reading(), TreeBuilder()
    add_records(read_records(Path(path), reading), reading, builder)
    if reading.names:
        builder.rename(names_of(builder.names, reading.names, reading))
    return builder.build()

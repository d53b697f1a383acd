"""Labelled images, from folders and from lists."""

import os
from pathlib import Path

import pytest

from protect.datasets.own import place_in_tree, read_labelled, tree_of_labels
from tests.support import write_photos

LISTS = {
    "plain": "path,label\n{rows}",
    "headless": "{rows}",
    "excel": "\ufeffOur photos;\r\n\r\nFile;Label\r\n{semicolons}\r\n;\r\n",
    "reordered": "id,Class,note,image\n{wide}",
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_gives_what_the_folders_give(photos, form):
    images = read_labelled(photos / "train")
    tree = tree_of_labels(images)
    pairs = [(os.path.relpath(image.path, photos), image.names[-1]) for image in reversed(images)]
    parts = {
        "rows": "".join(f"{path},{label}\n" for path, label in pairs),
        "semicolons": "".join(f"{path.replace('/', chr(92))}; {label.upper()}\r\n" for path, label in pairs),
        "wide": "".join(f'{i},{label},"a, b",{photos / path}\n' for i, (path, label) in enumerate(pairs)),
    }
    (photos / f"{form}.csv").write_bytes(LISTS[form].format(**parts).encode())
    assert place_in_tree(read_labelled(photos / f"{form}.csv"), tree) == place_in_tree(images, tree)


def test_hidden_and_other_files_are_passed_over(tmp_path):
    write_photos(tmp_path, ["a", ".thumbnails", "__MACOSX/a"], 1)
    for name in ("a/._0.png", "a/notes.txt", "README.md", "a/B.JPG"):
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert [Path(image.path).name for image in read_labelled(tmp_path)] == ["0.png", "B.JPG"]

"""Labelled images, from folders and from lists."""

import os
from pathlib import Path

import pytest

from protect.cli import main
from protect.datasets.own import place_in_tree, read_labelled, tree_of_labels, understood, walk_images
from protect.hierarchy.building import tree_from_paths
from protect.hierarchy.files import read_tree
from protect.hierarchy.reading import Reading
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


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def labels(source, **options):
    return {Path(image.path).stem: " > ".join(image.names) for image in read_labelled(source, Reading(**options))}


@pytest.fixture
def listed(tmp_path):
    touch(tmp_path, "all/owl/a.jpg", "all/kite/b.jpg")

    def write(name, content):
        (tmp_path / name).write_text(content.replace("A", "all/owl/a.jpg").replace("B", "all/kite/b.jpg"))
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("l.jsonl", '{"file_name": "A", "label": "owl"}\n{"file_name": "B", "label": "kite"}\n'),
        ("l.json", '{"A": "owl", "B": "kite"}'),
        ("l.yaml", "- {image: A, labels: [owl]}\n- {image: B, labels: [kite]}\n"),
        ("l.txt", "A owl\nB kite\n"),
        ("l.txt", "A\nB\n"),
        ("l.csv", "file, kite, owl\nA, 0, 1\nB, 1, 0\n"),
        ("l.csv", "image,label,path,probability\nA,owl,bird > owl,0.9\nB,kite,bird > kite,0.5\n"),
    ],
)
def test_every_form_of_list(listed, name, content):
    assert labels(listed(name, content)) == {"a": "owl", "b": "kite"}


@pytest.mark.parametrize(
    ("content", "advice", "options"),
    [
        ("file,label,word\nA,0,owl\nB,1,kite\n", "--label-field word", {"label": "word"}),
        ("A,4,0\nB,7,0\n", "--label-field folders", {"label": "folders"}),
        ("file,class,species\nA,bird,owl\nB,bird,kite\n", "--label-field species", {"ranks": ["species"]}),
        ("file,label\nowl/a.jpg,owl\nkite/b.jpg,kite\n", "--image-folder .*all", {"image_folder": "all"}),
        ("id,label\nall/owl/a,owl\nall/kite/b,kite\n", "--path-field id", {"path": "id"}),
    ],
)
def test_an_unclear_list_is_asked_about(listed, tmp_path, monkeypatch, content, advice, options):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=advice):
        labels(listed("l.csv", content))
    assert labels("l.csv", **options) == {"a": "owl", "b": "kite"}


def test_numbers_are_labels_until_a_file_names_them(listed, tmp_path):
    file = listed("l.csv", "path,label\nA,1\nB,0\n")
    assert labels(file) == {"a": "1", "b": "0"}
    assert labels(file, names=listed("names.txt", "kite\nowl\n")) == {"a": "owl", "b": "kite"}
    touch(tmp_path, "coded/n00000001/c.jpg", "coded/n00000002/d.jpg")
    names = listed("words.txt", "n00000001\tjay, blue jay\nn00000002\temu\n")
    assert labels(tmp_path / "coded", names=names) == {"c": "jay, blue jay", "d": "emu"}
    with pytest.raises(ValueError, match="calls both 1 and 0 'crane'"):
        labels(file, names=listed("names.csv", "id,name\n0,crane\n1,crane\n"))


def test_one_reading_serves_a_tree_and_a_list(listed):
    reading = Reading(ranks=["shelf", "thing"], label="guess", group="visit")
    tree = read_tree(listed("tree.csv", "thing,shelf\nowl,bird\nkite,bird\n"), reading)
    images = read_labelled(listed("l.csv", "file,visit,guess\nA,may,owl\nB,june,kite\n"), reading)
    assert [(item.classname, item.group) for item in place_in_tree(images, tree)] == [("owl", "may"), ("kite", "june")]
    assert understood(images) == "2 images in 2 classes and 2 groups, such as a.jpg as 'owl'"


def test_a_group_column_and_an_escaped_label(listed):
    images = read_labelled(listed("l.csv", "path,group,kind\nA,x,'=1+1\nB,,kite\n"))
    assert [(image.names, image.group) for image in images] == [(("=1+1",), "x"), (("kite",), "")]
    with pytest.raises(ValueError, match="line 2: the row has no label"):
        read_labelled(listed("l.csv", "path,label,group\nA,,x\n"))


def test_tree_show_takes_a_list(listed, capsys):
    assert main(["tree", "show", str(listed("l.csv", "path,label\nA,bird > owl\nB,bird > kite\n"))]) == 0
    output = capsys.readouterr()
    assert output.out == "bird\n├── kite\n└── owl\n"
    assert output.err.startswith("2 images in 2 classes")


def test_what_is_passed_over_on_request_is_named(listed, capsys):
    file, tree = listed("l.csv", "path,label\nA,owl\nB,kite\ngone.jpg,owl\n"), tree_from_paths([["owl"], ["emu"]])
    with pytest.raises(FileNotFoundError, match="--skip-unreadable"):
        read_labelled(file)
    reading = Reading(skip_unknown=True, skip_unreadable=True)
    images = read_labelled(file, reading)
    assert "gone.jpg" in capsys.readouterr().err
    with pytest.raises(ValueError, match="--skip-unknown"):
        place_in_tree(images, tree)
    assert [item.classname for item in place_in_tree(images, tree, reading)] == ["owl"]
    assert "1 images of 'kite'" in capsys.readouterr().err
    with pytest.raises(ValueError, match="not in the tree"):
        place_in_tree(images, tree_from_paths([["emu"]]), reading)


@pytest.mark.parametrize(
    "folders",
    [
        ["train/owl", "test/owl", "icons/owl"],
        ["train", "test"],
        ["train/owl", "train/kite"],
        ["v2/seg_train/owl", "v2/seg_test/owl"],
        ["owl/Training", "owl/Validation"],
    ],
)
def test_splits_are_no_classes(tmp_path, folders):
    touch(tmp_path, *(f"{folder}/a.jpg" for folder in folders))
    with pytest.raises(ValueError, match="splits rather than classes"):
        read_labelled(tmp_path)


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        (["owl/images", "kite/images"], ["owl", "kite"]),
        (["m/moor", "p/pool/indoor"], ["moor", "pool > indoor"]),
        (["train", "bullet train", "test tube"], ["train", "bullet train", "test tube"]),
        (["train/steam", "car/taxi"], ["train > steam", "car > taxi"]),
    ],
)
def test_folders_that_are_classes_and_those_that_are_not(tmp_path, folders, classes):
    touch(tmp_path, *(f"{folder}/{index}.jpg" for index, folder in enumerate(folders)))
    assert labels(tmp_path) == {str(index): name for index, name in enumerate(classes)}


def test_links_that_loop_or_lead_nowhere(tmp_path):
    touch(tmp_path, "in/a.jpg", "beside/b.jpg")
    for name, target in {"self": "self", "x": "y", "y": "x", "up": "..", "gone": "absent"}.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert list(walk_images(tmp_path / "in")) == [str(tmp_path / "in/a.jpg")]


def test_a_list_of_several_splits_is_refused(photos, tmp_path):
    rows = [f"{photos}/train/tree/0.png,tree,train\n", f"{photos}/test/vehicle/car/0.png,car,Test\n"]
    (tmp_path / "list.csv").write_text("path,label,split\n" + "".join(rows))
    with pytest.raises(ValueError, match="mixes test and train images"):
        read_labelled(tmp_path / "list.csv")
    (tmp_path / "list.csv").write_text("path,label,split\n" + "".join(rows).replace("Test", "train"))
    assert len(read_labelled(tmp_path / "list.csv")) == 2


def test_a_label_is_a_path_with_any_kind_of_space(photos, tmp_path):
    (tmp_path / "list.csv").write_text(f"path,label\n{photos}/train/tree/0.png,plant\xa0>\xa0tree\n", encoding="utf-8")
    assert read_labelled(tmp_path / "list.csv")[0].names == ("plant", "tree")

import csv
import json
import os
import random

import pytest
import torch

from protect.datasets import coop
from protect.datasets.base import Datum
from protect.datasets.build import build_dataset
from protect.datasets.published import Published
from protect.datasets.registry import DATASET_REGISTRY
from protect.datasets.splits import pick_shots
from protect.trainers.config import build_config
from tests.support import is_cut, write_dataset

SPLIT_FILE_DATASETS = [name for name in DATASET_REGISTRY if getattr(DATASET_REGISTRY.get(name), "split_id", "")]


def build(root, name, **settings):
    dotted = {f"DATASET.{key}": value for key, value in settings.items()}
    return build_dataset(
        build_config({"TRAINER.NAME": "CoOp", "SEED": 1, "DATASET.ROOT": root, "DATASET.NAME": name} | dotted)
    )


def touch(*paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.fixture
def root(shared, tmp_path):
    (tmp_path / "protect").symlink_to(shared / "protect")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "leaves", "internal", "depth", "count"),
    [
        ("cifar100", 100, 48, 10, 25),
        ("cifar100", 100, 48, 10, 100),
        ("sun", 324, 19, 3, 25),
        ("imagenet", 1000, 368, 15, 25),
        ("imagenet-a", 200, 91, 12, 25),
        ("imagenet-r", 200, 99, 13, 25),
    ],
)
def test_published_trees_and_cuts(shared, name, leaves, internal, depth, count):
    files = Published(shared, name)
    tree = files.tree
    assert (len(tree.leaves), len(tree) - len(tree.leaves), tree.height) == (leaves, internal, depth)
    raw = torch.load(shared / "protect" / name / f"treecuts_{count}_multi.pkl", weights_only=True)
    for cut, (texts, positions) in zip(files.cuts(count), raw.values(), strict=True):
        nodes = cut.nonzero().flatten()
        assert is_cut(tree, cut)
        assert [tree.texts[node] for node in nodes] == list(texts)
        assert tree.contains(nodes[positions], tree.leaves).all()


def listed_folders(root, name):
    """Each class's folder, with its text in the published tree."""
    tree = Published(root, name).tree
    with (root / "protect" / name / "gt_test.txt").open() as file:
        return {path.split("/")[-2]: tree.leaf_texts[int(label)] for path, label, _ in csv.reader(file)}


@pytest.mark.parametrize("name", ["ImageNet", "ImageNetV2", "ImageNetSketch", "ImageNetA", "ImageNetR"])
def test_imagenet_labels_are_sorted_wnids_on_the_published_tree(root, name):
    kind = DATASET_REGISTRY.get(name)
    texts = listed_folders(root, kind.tree_name)
    folders = [str(label) for label in range(1000)] if name == "ImageNetV2" else sorted(texts)
    touch(*(root / kind.folder / kind.test_images / folder / "a.JPEG" for folder in folders))
    touch(root / kind.folder / kind.test_images / "README.txt")
    touch(
        *(root / "imagenet/images/train" / wnid / f"{i}.JPEG" for wnid in texts for i in range(3) if name == "ImageNet")
    )
    dataset = build(root, name, LEAF_TEXTS="tree", NUM_SHOTS=2)
    assert dataset.classnames == [texts[wnid] for wnid in sorted(texts)]
    assert [(item.impath.split("/")[-2], item.label) for item in dataset.test] == list(
        zip(folders, range(1000), strict=False)
    )
    assert len(dataset.train_x) == (2000 if name == "ImageNet" else 0)
    assert all(is_cut(dataset.tree, cut) for cut in dataset.cuts)

    (root / kind.folder / "classnames.txt").write_text("".join(f"{wnid} name of {wnid}\n" for wnid in sorted(texts)))
    renamed = build(root, name)
    assert renamed.classnames == [f"name of {wnid}" for wnid in sorted(texts)]
    assert renamed.tree.parents == dataset.tree.parents


def test_sun(root):
    (root / "sun397/SUN397").mkdir(parents=True)
    dataset = build(root, "SUN", NUM_SHOTS=2)
    assert (len(dataset.train_x), len(dataset.test), dataset.classnames[0]) == (648, 16_200, "abbey")
    assert {dataset.classnames[item.label] for item in dataset.test if "/o/orchard/" in item.impath} == {"orchard"}


def test_shots_are_coops():
    items = [Datum(str(index), label) for label, size in ((7, 40), (3, 2), (0, 1300)) for index in range(size)]
    picked = [int(item.impath) for item in pick_shots(items, 4, random.Random(1))]
    assert picked == [8, 36, 4, 16, 0, 1, 241, 1014, 920, 967]


@pytest.mark.parametrize("name", SPLIT_FILE_DATASETS)
def test_coops_layouts(tmp_path, name):
    kind = DATASET_REGISTRY.get(name)
    with pytest.raises(FileNotFoundError, match=kind.folder):
        build(tmp_path, name)
    dataset = build(write_dataset(tmp_path, kind.folder, kind.images, name), name, NUM_SHOTS=5)
    assert [len(split) for split in (dataset.train_x, dataset.val, dataset.test)] == [30, 12, 24]
    assert all(os.path.exists(item.impath) for item in dataset.train_x)
    kind.split_file(tmp_path / kind.folder).unlink()
    with pytest.raises(FileNotFoundError, match=f"split_zhou_{name}.json"):
        build(tmp_path, name)


def test_aircraft(tmp_path):
    (tmp_path / "fgvc_aircraft").mkdir()
    (tmp_path / "fgvc_aircraft/variants.txt").write_text("707-320\nCessna 172\n")
    for split in coop.SPLITS:
        (tmp_path / f"fgvc_aircraft/images_variant_{split}.txt").write_text("01 Cessna 172\n02 707-320\n")
    dataset = build(tmp_path, "FGVCAircraft")
    assert dataset.classnames == ["707-320", "Cessna 172"]
    assert dataset.test[0] == Datum(f"{tmp_path}/fgvc_aircraft/images/01.jpg", 1, 0, "Cessna 172")


def test_base_and_new_keep_their_part_of_the_tree(data_root):
    new = build(data_root, "Caltech101", SUBSAMPLE_CLASSES="new", TREE=data_root / "tree.txt", TEST_PER_CLASS=1)
    assert [new.tree.full_name(leaf) for leaf in new.tree.leaf_nodes] == [
        "animal > bird > snow_goose",
        "vehicle > car",
        "tree",
    ]
    assert [(item.label, item.classname) for item in new.test] == list(enumerate(new.classnames))


def test_a_class_missing_from_the_tree(data_root, tmp_path):
    (tmp_path / "tree.txt").write_text((data_root / "tree.txt").read_text().replace("owl", "owls"))
    with pytest.raises(ValueError, match=r"'owl' is not in the tree\. The nearest is 'owls'"):
        build(data_root, "Caltech101", TREE=tmp_path / "tree.txt")


def shot_pickle(path):
    item = f"cdassl.data.datasets.base_dataset\nDatum\n)\x81(V_impath\nV{path}\nV_label\nI2\nV_domain\nI0\nV_classname\nVowl\ndb"
    return f"(Vtrain\n({item}lVval\n(ld.".encode("latin1")


def test_an_upstream_shot_cache_wins_after_the_data_has_moved(tmp_path):
    cache = write_dataset(tmp_path) / "caltech-101/split_fewshot/shot_1-seed_1.pkl"
    touch(cache)
    cache.write_bytes(shot_pickle("/old/disk/caltech-101/101_ObjectCategories/owl/5.png"))
    expected = Datum(f"{tmp_path}/caltech-101/101_ObjectCategories/owl/5.png", 2, 0, "owl")
    assert build(tmp_path, "Caltech101", NUM_SHOTS=1).train_x == [expected]

    cache.write_bytes(f"cos\nmkdir\n(V{tmp_path}/ran\ntR.".encode())
    with pytest.raises(ValueError, match=r"os\.mkdir, which is not on the allow-list"):
        build(tmp_path, "Caltech101", NUM_SHOTS=1)
    assert not (tmp_path / "ran").exists()


def test_a_broken_split_file(tmp_path):
    (write_dataset(tmp_path) / "caltech-101/split_zhou_Caltech101.json").write_text(json.dumps({"train": []}))
    with pytest.raises(ValueError, match="not a CoOp split file"):
        build(tmp_path, "Caltech101")

import os
from pathlib import Path

import pytest
from timm.data import ImageNetInfo

from protect.cli import main
from protect.hierarchy.files import read_tree
from protect.hierarchy.wordnet import trees as wordnet
from protect.trainers.launch import launch
from tests.support import write_photos

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and not Path(os.environ.get("WNSEARCHDIR", wordnet.SYSTEM_FOLDER)).exists(),
    reason="needs WordNet, such as Debian's wordnet-base",
)


@pytest.mark.parametrize(
    ("classes", "word"),
    [
        ("crane heron stork owl", "bird"),
        ("crane hoist winch forklift", "lifts"),
        ("seal otter walrus whale", "marine mammals"),
        ("mouse keyboard monitor printer", "electronic device"),
        ("maple_tree oak pine", "trees or shrubs"),
    ],
)
def test_a_sense_follows_the_other_classes(classes, word):
    assert word in wordnet.choose(classes.split())[0].senses[0].definition()


def test_imagenets_first_lemmas_get_half_the_wrong_senses():
    info = ImageNetInfo()
    truth = [wordnet.find_sense(wnid) for wnid in info.label_names()]
    lemmas = [description.split(",")[0] for description in info.label_descriptions()]
    firsts = [wordnet.load_wordnet().synsets(lemma.replace(" ", "_"), "n")[0] for lemma in lemmas]
    ours = [choice.senses[0] for choice in wordnet.choose(lemmas)]
    naive, wrong = (
        sum(sense != right for sense, right in zip(senses, truth, strict=True)) for senses in (firsts, ours)
    )
    print(f"{wrong} wrong, against {naive} for the first sense")
    assert 2 * wrong <= naive


def test_every_class_is_a_leaf_and_no_node_has_one_child():
    classes = ["dog", "poodle", "cat", "n02012849", "sports car", "truck", "zxqv"]
    tree = wordnet.wordnet_tree(classes)
    assert sorted(tree.names[leaf] for leaf in tree.leaf_nodes) == sorted(classes)
    assert all(len(children) != 1 for children in tree.children_of)
    assert tree.path(tree.find("poodle"))[-3:] == ["carnivore", "dog group", "poodle"]
    assert (tree.texts[tree.find("n02012849")], tree.path(tree.find("zxqv"))) == ("crane", ["zxqv"])


def test_senses_are_shown_and_pinned_in_a_file(tmp_path, capsys):
    folder, senses = (
        write_photos(tmp_path / "photos", ["crane", "heron", "owl", "winch", "toy widget"], 1),
        tmp_path / "s.csv",
    )
    build = ["tree", "build", str(folder), "--senses", str(senses), "--out", str(tmp_path / "t.txt"), "--force"]

    def crane_is_a_bird():
        assert main(build) == 0
        tree = read_tree(tmp_path / "t.txt")
        return "bird" in tree.path(tree.find("crane"))

    assert crane_is_a_bird()
    assert "toy widget: " in capsys.readouterr().err
    senses.write_text(senses.read_text().replace("crane,crane.n.05", "Crane,crane.n.04"))
    assert not crane_is_a_bird()
    senses.write_text("class;sense\ncrane;crane.n.99\n")
    assert main(build) == 1
    assert "line 2: 'crane.n.99' is no noun sense" in capsys.readouterr().err


def test_a_benchmark_dataset_under_wordnet(settings, data_root, capsys):
    assert "by_name" in launch(settings | {"DATASET.TREE": "wordnet"})
    assert main(["tree", "build", "--dataset", "caltech101", "--root", str(data_root)]) == 0
    assert "── snow_goose" in capsys.readouterr().out

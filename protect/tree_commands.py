"""`protect tree`: show, build and convert. None of them loads CLIP."""

import sys
from argparse import Namespace
from pathlib import Path

from protect.atomic import write_files
from protect.classifier.saved_model import DESCRIPTION_FILE, SavedModel
from protect.datasets.own import read_labelled, tree_of_labels
from protect.hierarchy.files import draw, read_tree, tree_bytes
from protect.hierarchy.tree import Tree
from protect.hierarchy.wordnet import trees as wordnet


def _open(source: str) -> Tree:
    path = Path(source)
    if (path / DESCRIPTION_FILE).exists():
        return SavedModel.load(path).tree
    return tree_of_labels(read_labelled(path)) if path.is_dir() else read_tree(path)


def _check_new(path: Path | None, force: bool) -> None:
    if path and path.exists() and not force:
        raise FileExistsError(f"{path} exists. Choose another name, or replace it with --force.")


def _deliver(tree: Tree, out: Path | None = None, depth: int | None = None) -> None:
    if out:
        write_files({out: tree_bytes(tree, out.suffix.lower())})
    else:
        print(*draw(tree, depth), sep="\n")
    print(f"{len(tree.leaf_nodes):,} leaves, {len(tree) - 1:,} nodes, {tree.height} levels", file=sys.stderr)


def show(arguments: Namespace) -> None:
    _deliver(_open(arguments.source), depth=arguments.depth)


def convert(arguments: Namespace) -> None:
    _check_new(arguments.out, arguments.force)
    _deliver(_open(arguments.source), arguments.out)


def _classes(arguments: Namespace) -> list[str]:
    if bool(arguments.source) == bool(arguments.dataset):
        raise ValueError("Give either a folder or file of classes, or --dataset.")
    if arguments.source:
        tree = _open(arguments.source)
        return list(dict.fromkeys(tree.names[leaf] for leaf in tree.leaf_nodes))
    from protect.configs.defaults import DEFAULTS
    from protect.configs.merge import to_config
    from protect.datasets.build import build_dataset
    from protect.datasets.registry import dataset_name

    settings = {"DATASET.NAME": dataset_name(arguments.dataset), "DATASET.ROOT": arguments.root, "EVAL.ONLY": True}
    dataset = build_dataset(to_config(DEFAULTS | settings))
    return list(dataset.class_ids or dataset.classnames)


def build(arguments: Namespace) -> None:
    _check_new(arguments.out, arguments.force)
    classes, senses = _classes(arguments), arguments.senses
    choices = wordnet.choose(classes, wordnet.read_senses(senses, classes) if senses and senses.exists() else {})
    if senses and not senses.exists():
        write_files({senses: wordnet.senses_bytes(choices, senses.suffix.lower())})
    advice = f"Edit {senses} and run this again." if senses else "To pin them, add --senses FILE.csv."
    wordnet.report_doubts(choices, advice)
    _deliver(wordnet.tree_of(choices), arguments.out)

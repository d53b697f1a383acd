"""`protect tree`: show, build and convert. None of them loads CLIP."""

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from protect.arguments.reading import reading_from
from protect.atomic import write_files
from protect.classifier.saved_model import DESCRIPTION_FILE, SavedModel
from protect.datasets.lists import is_list
from protect.datasets.own import Labelled, read_labelled, tree_of_labels, understood
from protect.hierarchy.files import draw, read_tree, tree_bytes
from protect.hierarchy.files.writing import is_written_tree
from protect.hierarchy.tree import Tree
from protect.hierarchy.wordnet import trees as wordnet


def _open(arguments: Namespace) -> tuple[Tree, list[Labelled]]:
    path, reading = Path(arguments.source), reading_from(arguments)
    if (path / DESCRIPTION_FILE).exists():
        return SavedModel.load(path, with_photos=False).tree, []
    if path.is_dir() or is_list(path, reading):
        labelled = read_labelled(path, reading)
        return tree_of_labels(labelled), labelled
    return read_tree(path, reading), []


def _check_target(path: Path | None, force: bool) -> None:
    """`--force` replaces an earlier output, and never a model, a list or a file that someone wrote by hand."""
    if path is None or not os.path.lexists(path):
        return
    if not path.is_file() or (path.stat().st_size and not is_written_tree(path)):
        raise FileExistsError(f"{path} exists, and is not a tree that this command wrote. Choose another name.")
    if not force:
        raise FileExistsError(f"{path} exists. Choose another name, or replace it with --force.")


def _deliver(tree: Tree, labelled: Sequence[Labelled] = (), out: Path | None = None, depth: int | None = None) -> None:
    if out:
        write_files({out: tree_bytes(tree, out.suffix.lower())})
    else:
        print(*draw(tree, depth), sep="\n")
    print(understood(labelled, tree), file=sys.stderr)


def show(arguments: Namespace) -> None:
    _deliver(*_open(arguments), depth=arguments.depth)


def convert(arguments: Namespace) -> None:
    _check_target(arguments.out, arguments.force)
    _deliver(*_open(arguments), out=arguments.out)


def _classes(arguments: Namespace) -> list[str]:
    if bool(arguments.source) == bool(arguments.dataset):
        raise ValueError("Give either a folder or file of classes, or --dataset.")
    if arguments.source:
        tree, _ = _open(arguments)
        return list(dict.fromkeys(tree.names[leaf] for leaf in tree.leaf_nodes))
    from protect.configs.defaults import DEFAULTS
    from protect.configs.merge import to_config
    from protect.datasets.build import build_dataset
    from protect.datasets.registry import dataset_name

    settings = {"DATASET.NAME": dataset_name(arguments.dataset), "DATASET.ROOT": arguments.root, "EVAL.ONLY": True}
    dataset = build_dataset(to_config(DEFAULTS | settings))
    return list(dataset.class_ids or dataset.classnames)


def build(arguments: Namespace) -> None:
    _check_target(arguments.out, arguments.force)
    if arguments.out and arguments.senses and os.path.realpath(arguments.out) == os.path.realpath(arguments.senses):
        raise ValueError("The tree would replace the senses. Give --out and --senses different files.")
    classes, senses = _classes(arguments), arguments.senses
    choices = wordnet.choose(classes, wordnet.read_senses(senses, classes) if senses and senses.exists() else {})
    if senses and not senses.exists():
        write_files({senses: wordnet.senses_bytes(choices, senses.suffix.lower())})
    advice = f"Edit {senses} and run this again." if senses else "To pin them, add --senses FILE.csv."
    wordnet.report_doubts(choices, advice)
    _deliver(wordnet.tree_of(choices), out=arguments.out)

"""Build a tree over class names or wnids from WordNet 3.0 (Princeton University), through nltk."""

import io
import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from protect.hierarchy.building import TreeBuilder
from protect.hierarchy.files.cells import column_key, read_rows, table_bytes
from protect.hierarchy.tree import ROOT, Tree, name_key, suggestion
from protect.hierarchy.wordnet.senses import Choice, Synset, choose_senses, parents_of, steps_up

CORPUS = "wordnet"  # nltk's name for it
WNID = re.compile(r"n\d{8}")
SYSTEM_FOLDER = "/usr/share/wordnet"
NO_SENSE = "none"


@cache
def load_wordnet() -> Any:
    """From $WNSEARCHDIR or the system's package; else nltk's own copy, which is downloaded if need be."""
    import nltk
    from nltk.corpus.reader.wordnet import WordNetCorpusReader

    class Reader(WordNetCorpusReader):
        """The system's package lacks two files that nltk reads and that the nouns' hierarchy does not need."""

        def open(self, file: str) -> Any:
            if file == "lexnames":
                return io.StringIO("".join(f"{number} file{number} 0\n" for number in range(45)))
            return super().open(file)

        def map_wn(self, version: str = CORPUS) -> None:
            return None

    folder = Path(os.environ.get("WNSEARCHDIR", SYSTEM_FOLDER))
    if (folder / "data.noun").exists():
        nltk.data.path.append(str(folder))  # nltk reads only from folders on its path
        root = str(folder)
    else:
        root = _nltk_copy(nltk)
    with warnings.catch_warnings(action="ignore"):  # that other languages are not loaded
        return Reader(root, None)


def _nltk_copy(nltk: Any) -> Any:
    for may_download in (True, False):
        for place in ("corpora/wordnet/", "corpora/wordnet.zip/wordnet/"):
            try:
                return nltk.data.find(place)
            except LookupError:
                continue
        if may_download:
            nltk.download(CORPUS, quiet=True)
    raise OSError(
        "WordNet is missing and could not be downloaded. Run `python -m nltk.downloader wordnet`, "
        "install the package wordnet-base, or point WNSEARCHDIR at WordNet 3.0's dict folder."
    )


def find_sense(text: str) -> Synset:
    """By a name such as `crane.n.05`, or by wnid."""
    from nltk.corpus.reader.wordnet import WordNetError

    try:
        with warnings.catch_warnings(action="ignore"):
            wordnet = load_wordnet()
            sense = (
                wordnet.synset_from_pos_and_offset("n", int(text[1:])) if WNID.fullmatch(text) else wordnet.synset(text)
            )
    except (WordNetError, ValueError):
        sense = None
    if sense is None or sense.pos() != "n":
        raise ValueError(f"{text!r} is no noun sense of WordNet 3.0. Senses look like crane.n.05 or n02012849.")
    return sense


def choose(classes: Sequence[str], pinned: Mapping[str, Synset | None] | None = None) -> list[Choice]:
    given = {name: find_sense(name) for name in classes if WNID.fullmatch(name)}
    return choose_senses(load_wordnet(), classes, given | dict(pinned or {}))


def _word(sense: Synset) -> str:
    return sense.lemma_names()[0].replace("_", " ")


def tree_of(choices: Sequence[Choice]) -> Tree:
    """Every class is a leaf. Of a chain of senses with the same classes beneath, the most specific stays."""
    support = Counter(above for choice in choices if choice.senses for above in steps_up(choice.senses[0]))

    def lineage(sense: Synset) -> list[Synset]:
        # Where WordNet gives several parents, the one with the most classes beneath it.
        parents = parents_of(sense)
        return [*(lineage(max(parents, key=support.__getitem__)) if parents else []), sense]

    lineages = [lineage(choice.senses[0]) if choice.senses else [] for choice in choices]
    branches = defaultdict(set)
    for choice, senses in zip(choices, lineages, strict=True):
        for sense, below in zip(senses, [*senses[1:], choice.name], strict=False):
            branches[sense].add(below)
    everywhere = set.intersection(*(set(senses) for senses in lineages if senses)) if any(lineages) else set()
    is_trunk_kept = not all(lineages)  # it then parts the known classes from the others

    class_keys, builder = {name_key(choice.name) for choice in choices}, TreeBuilder()
    for choice, senses in zip(choices, lineages, strict=True):
        node = ROOT
        for sense in senses:
            if len(branches[sense]) > 1 and (is_trunk_kept or sense not in everywhere) and parents_of(sense):
                node = builder.add(node, _word(sense) + (" group" if name_key(_word(sense)) in class_keys else ""))
        builder.add(node, choice.name, _word(senses[-1]) if senses and WNID.fullmatch(choice.name) else "")
    return builder.build()


def report_doubts(choices: Sequence[Choice], advice: str) -> None:
    doubtful = [choice for choice in choices if choice.is_doubtful]
    for choice in doubtful[:30]:
        print(f"  {choice.name}: {_gloss(choice.senses[0]) if choice.senses else 'not in WordNet'}", file=sys.stderr)
    if doubtful:
        print(f"{len(doubtful)} of {len(choices)} senses are doubtful. {advice}", file=sys.stderr)


def wordnet_tree(classes: Sequence[str]) -> Tree:
    choices = choose(classes)
    report_doubts(choices, "To pin them, use `protect tree build --senses FILE.csv`.")
    return tree_of(choices)


def _gloss(sense: Synset) -> str:
    return f"{sense.name()} ({sense.definition()[:70]})"


def senses_bytes(choices: Sequence[Choice], suffix: str) -> bytes:
    """A table to edit, the doubtful classes first. Only its first two columns are read back."""
    rows = [
        [
            choice.name,
            choice.senses[0].name() if choice.senses else NO_SENSE,
            "yes" if choice.is_doubtful else "",
            choice.senses[0].definition() if choice.senses else "",
            " / ".join(map(_gloss, choice.senses[1:6])),
        ]
        for choice in sorted(choices, key=lambda choice: not choice.is_doubtful)
    ]
    return table_bytes([["class", "sense", "doubtful", "meaning", "other senses"], *rows], suffix)


def read_senses(path: Path, classes: Sequence[str]) -> dict[str, Synset | None]:
    """The pinned senses. An empty cell leaves a class to be chosen for, and `none` keeps it at the top."""
    rows, by_key = read_rows(path), {name_key(name): name for name in classes}
    header = next((row for row in rows if {"class", "sense"} <= set(map(column_key, row.cells))), None)
    if header is None:
        raise ValueError(f"{path} needs a header with the columns `class` and `sense`.")
    columns = [list(map(column_key, header.cells)).index(key) for key in ("class", "sense")]
    pinned = {}
    for row in rows[rows.index(header) + 1 :]:
        name, sense = (row.cells[column] for column in columns)
        try:
            if name_key(name) not in by_key:
                raise ValueError(f"{name!r} is not one of the classes.{suggestion(name, classes)}")
            if sense:
                pinned[by_key[name_key(name)]] = None if sense.lower() == NO_SENSE else find_sense(sense.lower())
        except ValueError as error:
            raise ValueError(f"{row.place}: {error}") from error
    return pinned

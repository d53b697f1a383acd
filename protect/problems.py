"""An inspection in words, for the terminal and the page alike."""

from typing import NamedTuple

from protect.classifier.inspection import Inspection
from protect.hierarchy.tree import PATH_SEPARATOR


class Problem(NamedTuple):
    images: list[str]
    text: str


class Section(NamedTuple):
    title: str
    advice: str
    problems: list[Problem]
    is_harmless: bool = False


def sections_of(found: Inspection) -> list[Section]:
    """Those that have problems, the gravest first."""
    sections = [
        Section(
            "Probably misfiled",
            "Look at each, and move it if it is.",
            [
                Problem([x.image], f"{_apart(x.label, x.likelier, '{}, but likelier {}')} ({x.probability:.0%})")
                for x in found.misfiled
            ],
        ),
        Section(
            "One photo under two labels",
            "Keep it under the right one.",
            [
                Problem([x.image for x in group], " and ".join(dict.fromkeys(x.label for x in group)))
                for group in found.two_labels
            ],
        ),
        Section(
            "Shared with the other set",
            "A test on these flatters the model. Keep each pair on one side.",
            [Problem([x.image, x.other], "the same photo" if x.is_copy else "much alike") for x in found.shared],
        ),
        Section(
            "Unlike the rest",
            "Remove those that show none of the classes.",
            [Problem([x.image], x.label) for x in found.outliers],
        ),
        Section(
            "Classes that cannot be told apart",
            "Check their labels, add photos that show the difference, or merge them.",
            [
                Problem([], f"{_apart(*x.labels, '{} and {}')}: {x.share:.0%} of their photos are confused")
                for x in found.confused
            ],
        ),
        Section(
            "Thin classes",
            "Add photos, taken on other occasions. Copies and bursts count once.",
            [Problem([], f"{x.label}: {x.photos}") for x in found.thin],
        ),
        Section(
            "Copies",
            "They do no harm, and add nothing.",
            [Problem(group, f"{len(group)} copies") for group in found.copies],
            is_harmless=True,
        ),
        Section(
            "Bursts",
            "They do no harm: `fit` counts each as one photo.",
            [Problem(group, f"{len(group)} photos much alike") for group in found.bursts],
            is_harmless=True,
        ),
    ]
    return [section for section in sections if section.problems]


def _apart(first: str, second: str, wording: str) -> str:
    """By their own names, unless those are the same."""
    short = [name.rpartition(PATH_SEPARATOR)[2] for name in (first, second)]
    return wording.format(*(short if short[0] != short[1] else (first, second)))

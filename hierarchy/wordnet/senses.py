"""Choose each class name's WordNet sense from the company that it keeps."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from protect.hierarchy.tree import name_key

Synset = Any

# Chosen on CIFAR-100's names. The penalties are log-odds.
RANK_PENALTY = 0.7  # times the log of the sense's rank
UNPICTURED_PENALTY = 4.0
SYNONYM_PENALTY = 1.0  # the name is not the sense's main word
CAPITAL_PENALTY = 1.5  # caterpillar is not Caterpillar
PERSON_PENALTY = 1.0  # nearly any noun also names a kind of person
CROP_PENALTY = 2.0  # a picture of an apple seldom shows the tree
STEP_DECAY = 0.6  # how fast another class's influence fades with each step through the hierarchy
ROUNDS = 5
CONFIDENT = 0.75


@dataclass(frozen=True)
class Choice:
    name: str
    senses: list[Synset]  # the chosen one first; none where WordNet lacks the name
    confidence: float
    is_approximate: bool = False  # only a part of the name was found

    @property
    def is_doubtful(self) -> bool:
        return self.confidence < CONFIDENT or self.is_approximate


@cache
def steps_up(sense: Synset) -> dict[Synset, int]:
    """The sense and its ancestors, each with its least distance."""
    steps = {sense: 0}
    for parent in parents_of(sense):
        for above, distance in steps_up(parent).items():
            steps[above] = min(steps.get(above, distance + 1), distance + 1)
    return steps


def parents_of(sense: Synset) -> list[Synset]:
    return sorted(sense.hypernyms() + sense.instance_hypernyms())


def _candidates(wordnet: Any, name: str) -> tuple[str, list[Synset], bool]:
    """The phrase found, its senses, and whether it is less than the name."""

    def look_up(words: Sequence[str]) -> list[Synset]:
        spellings = ("_".join(words), "_".join(words).replace("-", "_"), "-".join(words), "".join(words))
        return next(filter(None, (wordnet.synsets(spelling, "n") for spelling in spellings if spelling)), [])

    if senses := look_up(name_key(name).split()):
        return name_key(name), senses, False
    words = re.split(r" or | of | with |[(,/]", name_key(name))[0].split() or name_key(name).split()
    # "maple tree" is the maple that is a tree.
    kinds = set(look_up(words[-1:]))
    if senses := [sense for sense in look_up(words[:-1]) if kinds & steps_up(sense).keys()]:
        return " ".join(words[:-1]), senses, False
    parts = [words[first:] for first in range(len(words))] + [words[:last] for last in range(len(words) - 1, 0, -1)]
    return next(((" ".join(part), senses, True) for part in parts if (senses := look_up(part))), (name, [], True))


def _is_a(sense: Synset, kind: str) -> bool:
    return any(above.name() == kind for above in steps_up(sense))


def _log_priors(name: str, phrase: str, senses: Sequence[Synset]) -> list[float]:
    names_produce = any(_is_a(sense, "produce.n.01") for sense in senses)
    priors = []
    for rank, sense in enumerate(senses, 1):
        spelling = next((word for word in sense.lemma_names() if name_key(word) == phrase), "")
        is_pictured = _is_a(sense, "physical_entity.n.01") and not sense.instance_hypernyms()
        penalty = (
            RANK_PENALTY * math.log(rank)
            + UNPICTURED_PENALTY * (not is_pictured)
            + SYNONYM_PENALTY * (spelling != sense.lemma_names()[0])
            + CAPITAL_PENALTY * (name.islower() and spelling[:1].isupper())
            + PERSON_PENALTY * (rank > 1 and _is_a(sense, "person.n.01"))
            + CROP_PENALTY * (names_produce and _is_a(sense, "plant.n.02"))
        )
        priors.append(-penalty)
    return priors


def _softmax(scores: Sequence[float]) -> list[float]:
    weights = [math.exp(score - max(scores)) for score in scores]
    return [weight / sum(weights) for weight in weights]


def _influence(senses: Sequence[Synset], beliefs: Sequence[float]) -> dict[Synset, float]:
    spread: dict[Synset, float] = defaultdict(float)
    for sense, belief in zip(senses, beliefs, strict=True):
        for above, distance in steps_up(sense).items():
            spread[above] += belief * STEP_DECAY**distance
    return spread


def choose_senses(wordnet: Any, names: Sequence[str], pinned: Mapping[str, Synset | None]) -> list[Choice]:
    """Each name leans to the senses that lie near the other names' likely senses, over a few rounds."""
    found = [
        (name, list(filter(None, [pinned[name]])), False) if name in pinned else _candidates(wordnet, name)
        for name in names
    ]
    priors = [_log_priors(name, phrase, senses) for name, (phrase, senses, _) in zip(names, found, strict=True)]
    beliefs = [_softmax(prior) for prior in priors]
    for _ in range(ROUNDS):
        influences = [_influence(senses, belief) for (_, senses, _), belief in zip(found, beliefs, strict=True)]
        total: dict[Synset, float] = defaultdict(float)
        for influence in influences:
            for above, amount in influence.items():
                total[above] += amount

        beliefs = []
        for (_, senses, _), prior, own in zip(found, priors, influences, strict=True):
            # A shared ancestor says more the deeper it lies.
            company = [
                sum(
                    (total[a] - own[a]) * STEP_DECAY**steps * a.max_depth() ** 2 for a, steps in steps_up(sense).items()
                )
                for sense in senses
            ]
            beliefs.append(_softmax([p + math.log(0.01 + max(c, 0)) for p, c in zip(prior, company, strict=True)]))

    choices = []
    for name, (_, senses, is_approximate), belief in zip(names, found, beliefs, strict=True):
        order = sorted(range(len(senses)), key=belief.__getitem__, reverse=True)
        choices.append(Choice(name, [senses[index] for index in order], max(belief, default=1.0), is_approximate))
    return choices

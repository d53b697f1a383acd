"""The headings that mean something by convention, as `column_key` spells them, and the kinds of values."""

import re
from collections.abc import Iterable

PARENT = re.compile(r"(parent|broader|superclass|hypernym)(name|node|class|category|label|taxon|nameusage)?(id|code)?")
CHILDREN = re.compile(r"children(ids)?|childids")
IDENTIFIER = re.compile(r"(child|node|category|class|label|taxon|unique|wn|m)?(id|code)|no|nr|index|idx")
NAME = re.compile(r"(child|node|category|class|taxon|display)?name|child|label|title")
TEXT = re.compile(r"(prompt)?text|prompt")
REMARK = re.compile(r"notes?|comments?|remarks?|description|definition|count|images|photos|url|source")
RANK = re.compile(
    r"(top|main|sub|super|infra|parent|child|coarse|fine)*"
    r"(level|lvl|l|rank|tier|depth|domain|kingdom|phylum|division|class|order|family|tribe|genus|species|variety|breed"
    r"|category|cat\d|group|department|section|type|kind|segment|product|item|name|label|leaf|node|taxon|path|child|)"
    r"(name|label)?\d*"
)
LINNAEAN_RANKS = ("domain", "kingdom", "phylum", "class", "order", "family", "tribe", "genus", "species")
NOTHING = ("", "null", "none", "n/a", "na", "-")

NUMBER = re.compile(r"[-+]?\d+([.,]\d+)*")
# Numbers, wnids and the like, and Google's machine ids.
CODE = re.compile(rf"{NUMBER.pattern}|[A-Za-z]{{1,4}}[-_:]?\d{{4,}}|/[mgt]/\w+")
IMAGE_FILE = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|tiff?|bmp|gif|avif|hei[cf]|hif)$", re.IGNORECASE)
ADDRESS = re.compile(rf"https?://.*|.*{IMAGE_FILE.pattern}", re.IGNORECASE)


def is_heading(key: str) -> bool:
    kinds = (PARENT, CHILDREN, IDENTIFIER, NAME, TEXT, RANK)
    return bool(key) and not key.isdigit() and any(kind.fullmatch(key) for kind in kinds)


def all_are(kind: re.Pattern[str], values: Iterable[str]) -> bool:
    """Whether some values are filled, and all those are of this kind."""
    filled = filter(None, values)
    first = next(filled, None)
    return first is not None and bool(kind.fullmatch(first)) and all(map(kind.fullmatch, filled))


def plain_id(value: str) -> str:
    """pandas writes whole numbers as `3.0` in a column that has a gap."""
    return value[:-2] if value.endswith(".0") and value[:-2].lstrip("-").isdigit() else value


def place_of_rank(key: str) -> float | None:
    """Where a heading such as `subfamily` or `level2` stands from the top, if it says."""
    if numbered := re.fullmatch(r"(level|lvl|l|rank|tier|depth|cat|category)(\d+)", key):
        return int(numbered[2])
    for prefix, shift in (("", 0), ("super", -0.4), ("sub", 0.2), ("infra", 0.4)):
        if key.startswith(prefix) and key.removeprefix(prefix) in LINNAEAN_RANKS:
            return LINNAEAN_RANKS.index(key.removeprefix(prefix)) + shift
    return None

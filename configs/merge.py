"""Read settings as flat `KEY: value` pairs, check them, and make a yacs config of them."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from protect.configs.defaults import CHOICES, REQUIREMENTS, WITHOUT_EFFECT

BUNDLED = Path(__file__).parent
BASE_KEY = "_BASE_"
DEFAULT_PHRASE = "a photo of a"


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def read_settings(path: str | Path, _including: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A YAML file's settings, over those of its `_BASE_`. `configs/...` also finds a bundled recipe."""
    file = Path(path)
    if not file.exists() and file.parts[:1] == ("configs",):
        file = BUNDLED.joinpath(*file.parts[1:])
    if not file.is_file():
        raise FileNotFoundError(f"There is no config file {path}.")
    if file.resolve() in _including:
        raise ValueError(f"{file} is its own {BASE_KEY}.")
    try:
        nested = yaml.safe_load(file.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not valid YAML: {error}") from error
    if not isinstance(nested, dict):
        raise ValueError(f"{file} should hold KEY: value lines.")
    base = nested.pop(BASE_KEY, None)
    if base and not isinstance(base, str):
        raise ValueError(f"{BASE_KEY} in {file} should name one file.")
    inherited = read_settings(file.parent / base, (*_including, file.resolve())) if base else {}
    return inherited | canonical(dict(flatten(nested)))


def canonical(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Upstream has a precision key for each trainer, where one serves."""
    return {
        re.sub(r"^TRAINER\.\w+\.PREC$", "MODEL.PRECISION", key): value
        for key, value in settings.items()
        if key not in WITHOUT_EFFECT
    }


def coerce(key: str, value: Any, default: Any) -> Any:
    """The value in its default's type. Text is read as a Python literal where text is not wanted."""
    if key.endswith("CTX_INIT"):  # a switch in KgCoOp's, ProGrad's and TCP's configs
        value = {"True": DEFAULT_PHRASE, "False": "", "None": ""}.get(str(value), value)
    if isinstance(default, str):
        return "" if value is None else str(value)
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.capitalize() if isinstance(default, bool) else value)
    if (type(default), type(value)) in ((float, int), (tuple, list), (list, tuple)):
        value = type(default)(value)
    if type(value) is not type(default):
        raise ValueError(f"{key} takes a value of type {type(default).__name__}, such as {default!r}, not {value!r}.")
    return value


def merged(defaults: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(defaults)
    for key, value in canonical(settings).items():
        if key not in defaults:
            near = get_close_matches(key.upper(), defaults, 1)
            raise ValueError(f"There is no config key {key}." + (f" Did you mean {near[0]}?" if near else ""))
        values[key] = coerce(key, value, defaults[key])
        if key in CHOICES and values[key] not in CHOICES[key]:
            raise ValueError(f"{key} must be one of {', '.join(filter(None, CHOICES[key]))}, not {value!r}.")
        if key in REQUIREMENTS and not REQUIREMENTS[key][1](values[key]):
            raise ValueError(f"{key} must be {REQUIREMENTS[key][0]}, not {value}.")
    return values


def to_config(values: Mapping[str, Any]) -> CfgNode:
    cfg = CfgNode()
    for key, value in values.items():
        *sections, name = key.split(".")
        node = cfg
        for section in sections:
            node = node.setdefault(section, CfgNode())
        node[name] = value
    cfg.freeze()
    return cfg

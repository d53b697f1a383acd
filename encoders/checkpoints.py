"""Find a backbone's weights by name, and open them through open_clip or timm without reading them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from torch import nn
from torch.overrides import TorchFunctionMode

from protect.encoders.facts import local_folder

# DINOv2's own 518 pixels would cost six times as much as the tower that it stands beside.
LARGEST_TIMM_VIT = 256, 224  # past the first size, a ViT runs at the second
_is_building = ContextVar("is_building", default=False)


class Opened(NamedTuple):
    model: Any  # its parameters are mapped from the file, so a tower that is never used is never read
    file: str
    config: dict[str, Any]  # open_clip's; empty for a timm model, which has no text tower


def resolve(name: str) -> tuple[str, str | None]:
    """The library's model name and weights tag. A timm model's name starts with `timm:`."""
    if name.startswith("hf-hub:"):
        return name, None
    model, _, tag = name.partition(":")
    model = model.replace("/", "-").replace("@336px", "-336")
    if model not in open_clip.list_models():
        if folder := local_folder(name):
            return f"local-dir:{folder}", None
        if timm.is_model(name):
            return f"timm:{name}", None
        near = get_close_matches(model, [*open_clip.list_models(), *timm.list_models()], 1)
        raise ValueError(
            f"The backbone {name!r} is neither a model of open_clip or timm nor a folder with an open_clip_config.json."
            + (f" Did you mean {near[0]}?" if near else "")
        )
    tags = open_clip.list_pretrained_tags_by_model(model)
    tag = tag or ("openai" if "openai" in tags else tags[0] if len(tags) == 1 else "")
    if tag not in tags:
        raise ValueError(f"Name the weights as {model}:TAG, with one of: {', '.join(tags) or '(none published)'}.")
    return model, tag


def hub_file(repository: str, file: str) -> str:
    """A file that was fetched earlier is not asked for again, which would wait on a bad network."""
    found = try_to_load_from_cache(repository, file)
    return found if isinstance(found, str) else hf_hub_download(repository, file)


def open_checkpoint(name: str) -> Opened:
    model_name, tag = resolve(name)
    try:
        opened = _open_timm(name) if model_name.startswith("timm:") else _open_clip(model_name, tag)
    except (RuntimeError, OSError) as error:
        raise OSError(f"Cannot load the weights of {name}: {error}") from error
    opened.model.eval().requires_grad_(False)
    return opened


def _open_clip(model_name: str, tag: str | None) -> Opened:
    config = open_clip.get_model_config(model_name)
    if "vision_cfg" not in config or "embed_dim" not in config:
        raise ValueError(f"{model_name} does not match images with text, so it cannot classify them.")
    weights = open_clip.get_pretrained_cfg(model_name, tag) if tag else {}
    # open_clip only warns when weights trained with QuickGELU meet a model that runs GELU.
    config["quick_gelu"] = bool(config.get("quick_gelu") or weights.get("quick_gelu"))
    file = _open_clip_file(model_name, weights)
    with _without_parameters():
        model = open_clip.create_model(
            model_name,
            file if tag else None,
            load_weights=False,
            pretrained_text=False,
            force_quick_gelu=config["quick_gelu"],
            force_preprocess_cfg=weights,
        )
    model.load_state_dict = partial(model.load_state_dict, assign=True)
    open_clip.load_checkpoint(model, file)
    del model.load_state_dict  # a cycle, which would keep the file mapped
    return Opened(model, file, config)


def _open_clip_file(model_name: str, weights: dict[str, Any]) -> str:
    kind, _, place = model_name.partition(":")
    if kind == "local-dir":
        if not (file := open_clip.factory._find_checkpoint_in_dir(Path(place))):
            raise FileNotFoundError(f"{place} holds no weights.")
        return file
    weights = {"hf_hub": f"{place}/"} if kind == "hf-hub" else weights
    repository, _, file = weights.get("hf_hub", "").rpartition("/")
    found = repository and try_to_load_from_cache(repository, file or open_clip.constants.HF_SAFE_WEIGHTS_NAME)
    return found if found and isinstance(found, str) else open_clip.download_pretrained(weights)


def _open_timm(name: str) -> Opened:
    published = timm.get_pretrained_cfg(name)
    if not published or not (published.file or published.hf_hub_id):
        raise ValueError(f"timm has no weights for {name}.")
    file = published.file or hub_file(str(published.hf_hub_id), "model.safetensors")
    limit, smaller = LARGEST_TIMM_VIT
    options: dict[str, Any] = {}
    if name.startswith("vit_") and published.input_size[-1] > limit:
        options["img_size"] = smaller
    with _without_parameters():
        model: Any = timm.create_model(name, num_classes=0, **options)
    model.load_state_dict = partial(model.load_state_dict, assign=True)
    fit_positions = timm.models.vision_transformer.checkpoint_filter_fn if options else None
    model.pretrained_cfg["file"] = file
    timm.models.load_pretrained(model, model.pretrained_cfg, num_classes=0, filter_fn=fit_positions)
    del model.load_state_dict
    if options:
        model.pretrained_cfg["input_size"] = (3, smaller, smaller)
    return Opened(model, file, {})


def _drop_storage(module: nn.Module, name: str, parameter: nn.Parameter | None) -> Any:
    return nn.Parameter(parameter.to("meta")) if _is_building.get() and parameter is not None else None


nn.modules.module.register_module_parameter_registration_hook(_drop_storage)
# open_clip warns of random weights, which `load_checkpoint` then replaces.
logging.getLogger(open_clip.factory.__name__).addFilter(lambda _: not _is_building.get())


class _NoDraws(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.to and args[0].is_meta:
            return args[0]
        return (torch.empty if func in (torch.randn, torch.rand) else func)(*args, **(kwargs or {}))


@contextmanager
def _without_parameters() -> Iterator[None]:
    """Modules built here get real buffers, but their parameters cost no time, memory or random numbers."""
    token = _is_building.set(True)
    try:
        with _NoDraws():
            yield
    finally:
        _is_building.reset(token)

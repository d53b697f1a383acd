"""A frozen open_clip model, found by upstream's name, an open_clip name or a folder."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any

import open_clip
import torch
from huggingface_hub import try_to_load_from_cache
from open_clip.model import CLIPTextCfg, CLIPVisionCfg
from torch.overrides import TorchFunctionMode

from protect.encoders.hardware import choose_device, choose_dtype
from protect.encoders.image import PlainTower, VisionTransformer
from protect.encoders.pictures import Preprocessing
from protect.encoders.text import TextEncoder
from protect.encoders.tokenizer import Tokenizer

# Towers that differ from CLIP's in these settings alone run on the fast encoders.
TEXT_SIZES = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}
VISION_SIZES = {"image_size", "patch_size", "width", "head_width", "layers", "mlp_ratio", "patch_dropout"}


def resolve(name: str) -> tuple[str, str | None]:
    """open_clip's model name and weights tag for `ViT-B/16`, `ViT-B-32:laion2b_e16`, `hf-hub:...` or a folder."""
    if name.startswith("hf-hub:"):
        return name, None
    model, _, tag = name.partition(":")
    model = model.replace("/", "-").replace("@336px", "-336")
    if model not in open_clip.list_models():
        folder = Path(name.removeprefix("local-dir:")).expanduser()
        if (folder / "open_clip_config.json").is_file():
            return f"local-dir:{folder.resolve()}", None
        near = get_close_matches(model, open_clip.list_models(), 1)
        raise ValueError(
            f"The backbone {name!r} is neither an open_clip model nor a folder with an open_clip_config.json."
            + (f" Did you mean {near[0]}?" if near else "")
        )
    tags = open_clip.list_pretrained_tags_by_model(model)
    tag = tag or ("openai" if "openai" in tags else tags[0] if len(tags) == 1 else "")
    if tag not in tags:
        raise ValueError(f"Name the weights as {model}:TAG, with one of: {', '.join(tags) or '(none published)'}.")
    return model, tag


def files_stamp(name: str) -> object:
    """Changes when a backbone in a local folder does."""
    model, _ = resolve(name)
    files = Path(model.removeprefix("local-dir:")).iterdir() if model.startswith("local-dir:") else ()
    return model, frozenset((file.name, file.stat().st_mtime_ns) for file in files if file.is_file())


def _downloaded(weights: dict[str, Any]) -> str | None:
    """The file of weights fetched earlier. open_clip would ask the hub again, and wait on a bad network."""
    repository, _, file = weights.get("hf_hub", "").rpartition("/")
    found = repository and try_to_load_from_cache(repository, file or open_clip.constants.HF_SAFE_WEIGHTS_NAME)
    return found if found and isinstance(found, str) else None


def _changed_settings(defaults: Any, settings: dict[str, Any]) -> set[str]:
    return {key for key, value in settings.items() if value != getattr(defaults, key, None)}


class _SkipRandomFill(TorchFunctionMode):
    """Most of open_clip's loading time goes on random values that the checkpoint then overwrites."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


class Backbone:
    """Not an `nn.Module`, so that a method which holds one never saves, moves or trains it."""

    def __init__(
        self, name: str, precision: str = "auto", device: torch.device | None = None, **preprocessing: Any
    ) -> None:
        self.device = device or choose_device()
        self.dtype = choose_dtype(precision, self.device)
        model_name, tag = resolve(name)
        self.name = model_name.removeprefix("local-dir:") if tag is None else name

        self._architecture = config = open_clip.get_model_config(model_name)
        unusual = _changed_settings(CLIPTextCfg(), config.get("text_cfg", {"text_cfg": "none"})) - TEXT_SIZES
        if unusual or "multimodal_cfg" in config:
            raise ValueError(
                f"{name} cannot be used: prompts need CLIP's own causal text tower, and this one differs in "
                f"{', '.join(sorted(unusual)) or 'its decoder'}. Try ViT-B/16."
            )
        # open_clip only warns when weights trained with QuickGELU meet a model that runs GELU.
        weights = open_clip.get_pretrained_cfg(model_name, tag) if tag else {}
        quick_gelu = config["quick_gelu"] = bool(config.get("quick_gelu") or weights.get("quick_gelu"))
        try:
            with _SkipRandomFill():
                model = open_clip.create_model(
                    model_name,
                    _downloaded(weights) or tag,
                    force_quick_gelu=quick_gelu,
                    force_preprocess_cfg=weights,
                    require_pretrained=True,
                )
        except RuntimeError as error:
            raise OSError(f"Cannot load the weights of {name}: {error}") from error
        model.eval().requires_grad_(False)
        self.weights_id = _weights_id(model)

        own = dict(model.visual.preprocess_cfg)
        del own["mode"]
        own["size"] = (own["size"],) * 2 if isinstance(own["size"], int) else own["size"]
        chosen = {key: preprocessing.get(key, value) for key, value in own.items()}
        self.preprocessing = Preprocessing(**_tuples(chosen))
        if self.preprocessing.size != tuple(own["size"]):
            raise ValueError(f"{name} takes images of {tuple(own['size'])} pixels, not {self.preprocessing.size}.")

        self.dim: int = config["embed_dim"]
        self.logit_scale: float = model.logit_scale.exp().item()
        self.tokenizer = Tokenizer(open_clip.SimpleTokenizer(context_length=model.context_length))
        self.text = TextEncoder(getattr(model, "text", model), self.dtype, quick_gelu).to(self.device)
        vision = config["vision_cfg"]
        is_vit = isinstance(vision.get("layers"), int) and _changed_settings(CLIPVisionCfg(), vision) <= VISION_SIZES
        self.image = (
            VisionTransformer(model.visual, self.dtype, quick_gelu) if is_vit else PlainTower(model.visual, self.dtype)
        ).to(self.device)

    @property
    def vit(self) -> VisionTransformer:
        if not isinstance(self.image, VisionTransformer):
            raise ValueError(f"This method works inside a ViT image tower, and {self.name} has none. Try ViT-B/16.")
        return self.image

    @cached_property
    def image_fingerprint(self) -> str:
        """A hash of all that decides an image's features: weights, architecture, preprocessing and arithmetic."""
        settings = [self._architecture, asdict(self.preprocessing), str(self.dtype), self.device.type]
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for tensor in self.image.state_dict().values():
            digest.update(tensor.to_dense().cpu().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _weights_id(model: torch.nn.Module) -> str:
    """Tells checkpoints apart at any precision, from the first values of each matrix. Saved models record it."""
    samples = (parameter.flatten()[:16].numpy().tobytes() for parameter in model.parameters() if parameter.dim() > 1)
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:16]


def _tuples(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()}

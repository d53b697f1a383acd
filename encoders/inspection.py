"""Look at a backbone once, to learn its facts and which of its towers the fast encoders can run."""

import hashlib
from typing import Any

import timm
import torch
from open_clip.model import CLIPTextCfg, CLIPVisionCfg
from safetensors import safe_open
from timm.layers import Attention, Mlp
from torch import nn

from protect.encoders.checkpoints import open_checkpoint, resolve
from protect.encoders.facts import Facts, stamp_of
from protect.encoders.image import runs_tensors

# Towers that differ from CLIP's in these settings alone run on the fast encoders.
TEXT_SIZES = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}
VISION_SIZES = {"image_size", "patch_size", "width", "head_width", "layers", "mlp_ratio", "patch_dropout"}
ACTIVATIONS = {"GELU": "gelu", "GELUTanh": "gelu_tanh", "QuickGELU": "quick_gelu"}


def inspect_backbone(name: str) -> Facts:
    model, file, config = open_checkpoint(name)
    model_name, _ = resolve(name)
    tower, prefix = (model.visual, "visual.") if config else (model, "")
    if config and "timm_model_name" not in config["vision_cfg"]:
        vit = _open_clip_vit(tower, config)
    else:
        vit = _timm_vit(getattr(tower, "trunk", tower))
    tensors = tower.state_dict()
    return Facts(
        name=model_name.removeprefix("local-dir:") if model_name.startswith("local-dir:") else name,
        file=file,
        stamp=stamp_of(name, file),
        architecture=config or {"timm": name},
        weights_id=weights_id(model),
        preprocessing=_preprocessing(tower, bool(config)),
        dim=config["embed_dim"] if config else model.head_hidden_size,
        logit_scale=model.logit_scale.float().exp().item() if config else 1.0,
        has_text=bool(config),
        text_differences=text_differences(config),
        image_prefix=prefix,
        vit=vit if vit and runs_tensors(tensors) else None,
        is_verbatim=_holds(file, {prefix + key: list(tensor.shape) for key, tensor in tensors.items()}),
    )


def weights_id(model: nn.Module) -> str:
    """Tells checkpoints apart at any precision, from the first values of each matrix. Saved models record it."""
    samples = (tensor.flatten()[:16].float().numpy().tobytes() for tensor in model.parameters() if tensor.dim() > 1)
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()[:16]


def text_differences(config: dict[str, Any]) -> list[str]:
    if "text_cfg" not in config or "multimodal_cfg" in config:
        return ["its decoder" if config else "being absent"]
    return sorted(_changed_settings(CLIPTextCfg(), config["text_cfg"]) - TEXT_SIZES)


def _changed_settings(defaults: Any, settings: dict[str, Any]) -> set[str]:
    return {key for key, value in settings.items() if value != getattr(defaults, key, None)}


def _open_clip_vit(tower: Any, config: dict[str, Any]) -> dict[str, Any] | None:
    vision = config["vision_cfg"]
    if not isinstance(vision.get("layers"), int) or _changed_settings(CLIPVisionCfg(), vision) - VISION_SIZES:
        return None
    activation = "quick_gelu" if config["quick_gelu"] else "gelu"
    return {"heads": tower.transformer.resblocks[0].attn.num_heads, "activation": activation, "eps": tower.ln_post.eps}


def _timm_vit(trunk: Any) -> dict[str, Any] | None:
    """The settings that its tensors do not show. `runs_tensors` checks the rest."""
    if type(trunk) is not timm.models.VisionTransformer or trunk.global_pool not in ("token", "map"):
        return None
    block: Any = trunk.blocks[0]
    if (type(block), type(block.attn), type(block.mlp)) != (timm.models.vision_transformer.Block, Attention, Mlp):
        return None
    activation = ACTIVATIONS.get(type(block.mlp.act).__name__)
    is_plain = isinstance(block.norm1, torch.nn.LayerNorm) and getattr(block.mlp.act, "approximate", "none") == "none"
    if not (activation and is_plain) or (trunk.global_pool == "map" and trunk.num_prefix_tokens):
        return None
    return {"heads": block.attn.num_heads, "activation": activation, "eps": block.norm1.eps}


def _preprocessing(tower: Any, is_open_clip: bool) -> dict[str, Any]:
    if is_open_clip:
        own = {key: value for key, value in tower.preprocess_cfg.items() if key != "mode"}
        return own | {"size": (own["size"],) * 2 if isinstance(own["size"], int) else own["size"]}
    published = tower.pretrained_cfg
    return {key: published[key] for key in ("mean", "std", "interpolation")} | {
        "size": published["input_size"][1:],
        "resize_mode": "squash" if published.get("crop_mode") == "squash" else "shortest",
        "fill_color": 0,
    }


def _holds(file: str, shapes: dict[str, list[int]]) -> bool:
    if not file.endswith(".safetensors"):
        return False
    with safe_open(file, "pt") as content:
        stored = set(content.keys())
        return all(key in stored and content.get_slice(key).get_shape() == shape for key, shape in shapes.items())

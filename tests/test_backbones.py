"""Every family of backbone, against its own library's features."""

import json
import os
import sys

import numpy as np
import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import protect
from protect.classifier.names import spoken, with_kind
from protect.encoders.backbone import Backbone
from protect.encoders.image import VisionTransformer
from protect.encoders.pictures import Preprocessing
from protect.encoders.plain import _without_tf32
from protect.hierarchy.building import tree_from_paths
from tests.support import picture, run

CPU = torch.device("cpu")
PROMPTS = [("a photo of a {}.", name) for name in ("dog", "Snow_Goose", "car!")]
TEXT = {"context_length": 16, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2}
BIDIRECTIONAL = TEXT | {"no_causal_mask": True, "proj_bias": True, "pool_type": "last", "norm_kwargs": {"eps": 1e-6}}
WORDS = ["<pad>", "<eos>", "<unk>", "a", "photo", "of", "dog", "snow", "goose", "car"]
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}


def timm_tower(name, pool, projection, **changes):
    settings = {"timm_model_name": name, "timm_pool": pool, "timm_proj": projection}
    return settings | {"image_size": 32, "timm_model_kwargs": changes}


FAMILIES = {
    "SigLIP": {
        "init_logit_bias": -10,
        "vision_cfg": timm_tower("vit_base_patch16_siglip_224", "map", "none", **VIT),
        "text_cfg": BIDIRECTIONAL | {"hf_tokenizer_name": "own", "tokenizer_kwargs": {"clean": "canonicalize"}},
    },
    "registers": {
        "vision_cfg": timm_tower("vit_small_patch14_reg4_dinov2", "token", "linear", **VIT),
        "text_cfg": TEXT,
    },
    "PE": {"vision_cfg": timm_tower("vit_pe_core_base_patch16_224", "map", None, **VIT | {"embed_dim": 32})},
    "MobileCLIP": {
        "vision_cfg": timm_tower("fastvit_mci0", "avg", None, layers=[1, 1, 1, 1], embed_dims=[32, 32, 32, 32]),
        "text_cfg": TEXT | {"no_causal_mask": True},
    },
    "ConvNeXt": {"vision_cfg": timm_tower("convnext_atto", "", "linear", depths=[1, 1, 1, 1], dims=[8, 8, 8, 8])},
}
FAST = {"SigLIP", "registers"}


def randomized(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)


def write_family(folder, family):
    config = {"embed_dim": 24, "custom_text": True, "text_cfg": TEXT} | FAMILIES[family]
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(
        json.dumps(
            {"model_cfg": config, "preprocess_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}}
        )
    )
    model = randomized(open_clip.create_model(f"local-dir:{folder}"))
    save_file({key: x.contiguous() for key, x in model.state_dict().items()}, folder / "open_clip_model.safetensors")
    end = {"SpecialToken": {"id": "<eos>", "type_id": 0}}
    sentence = [{"Sequence": {"id": "A", "type_id": 0}}, end]
    special = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<pad>"} | special, {"id": 1, "content": "<eos>"} | special],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": sentence,
            "pair": [*sentence, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<eos>": {"id": "<eos>", "ids": [1], "tokens": ["<eos>"]}},
        },
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "<unk>"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"pad_token": "<pad>"}')
    return model


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    write_family(folder := tmp_path_factory.mktemp("siglip"), "SigLIP")
    return str(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_features_equal_open_clips(tmp_path, family):
    model, backbone, images = (
        write_family(tmp_path, family),
        Backbone(str(tmp_path), "fp32", CPU),
        torch.randn(5, 3, 32, 32),
    )
    assert isinstance(backbone.image, VisionTransformer) == (family in FAST)
    torch.testing.assert_close(backbone.image(images), model.encode_image(images, normalize=True), atol=1e-5, rtol=0)
    if family == "SigLIP":
        sentences = [[3, 4, 5, 3, *name, 1] for name in ([6], [7, 8], [9])]
        tokens = torch.tensor([sentence + [0] * (16 - len(sentence)) for sentence in sentences])
    else:
        tokens = open_clip.tokenize([template.format(name.replace("_", " ")) for template, name in PROMPTS], 16)
    torch.testing.assert_close(
        backbone.read_prompts(PROMPTS), model.encode_text(tokens, normalize=True), atol=1e-5, rtol=0
    )
    with pytest.raises(ValueError, match="too long"):
        backbone.read_prompts([("{}", "dog " * 16)])
    if backbone.image.depth:
        _, (tokens,) = model.visual.trunk.forward_intermediates(images, [1], output_fmt="NLC")
        expected = F.layer_norm(tokens.mean(1), tokens.shape[-1:])
        torch.testing.assert_close(backbone.image(images, pooled_blocks=[1])[:, 24:], expected, atol=1e-4, rtol=0)
    assert bool(backbone.image.depth) == (family in (*FAST, "PE"))


@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
@pytest.mark.parametrize("size", [(32, 32), (32, 48)])
def test_pixels_equal_open_clips(mode, size):
    settings = {"size": size, "mean": (0.0,) * 3, "std": (1.0,) * 3, "resize_mode": mode, "fill_color": 7}
    ours = Preprocessing(interpolation="bicubic", **settings)
    theirs = open_clip.transform.image_transform_v2(open_clip.transform.PreprocessCfg(**settings), is_train=False)
    for shape in np.random.default_rng(0).integers(9, 120, (40, 2)).tolist():
        image = picture((90, 120, 30), 0, shape)
        torch.testing.assert_close(ours.normalize([ours.pixels(image)], CPU)[0], theirs(image))


def test_the_presets_take_a_tower_that_prompts_cannot_and_predict_without_its_text(siglip, photos, tmp_path):
    with pytest.raises(ValueError, match=r"causal text tower.*Use ViT-B/16"):
        protect.fit(photos / "train", trainer="CoOp", backbone=siglip)
    for preset in ("best", "fast"):
        model = protect.fit(photos / "train", preset=preset, backbone=siglip)
        assert model.evaluate(photos / "test")["leaf_accuracy"] > 90
    model.save(tmp_path / "model")
    code = "import sys, protect; print(protect.load(sys.argv[1]).predict(sys.argv[2])[0].label, 'open_clip' in sys.modules)"
    assert run(sys.executable, "-c", code, tmp_path / "model", photos / "test/tree").stdout == "tree False\n"


def test_a_timm_tower_stands_beside_another(tiny, photos, tmp_path, monkeypatch):
    theirs = randomized(timm.create_model("test_vit", num_classes=0))
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    monkeypatch.setattr("protect.encoders.checkpoints.hub_file", lambda *_: str(tmp_path / "model.safetensors"))
    monkeypatch.setenv("PROTECT_CACHE", str(tmp_path / "cache"))
    images = torch.randn(2, 3, 160, 160)
    torch.testing.assert_close(Backbone("test_vit", "fp32", CPU).image(images), F.normalize(theirs(images), dim=-1))

    protect.fit(photos / "train", backbone=f"{tiny}+test_vit").save(tmp_path / "model")
    model = protect.load(tmp_path / "model")
    assert model.classifier.layout == [[24, 48, 48], [64, 64, 64, 64, 64]]
    assert model.evaluate(photos / "test")["leaf_accuracy"] > 90
    with pytest.raises(ValueError, match="has no text tower"):
        protect.fit(photos / "train", backbone="test_vit")
    with pytest.raises(ValueError, match="second backbone"):
        protect.fit(photos / "train", backbone=f"{tiny}+test_vit", trainer="CoOp")


REAL = ["ViT-B/32", "ViT-B/16", "ViT-L/14", "RN50", "ViT-B-16-SigLIP", "ViT-B-16-SigLIP2"]


@pytest.mark.skipif(not os.environ.get("REAL_WEIGHTS"), reason="downloads 7 GB; set REAL_WEIGHTS=1")
@pytest.mark.parametrize("name", [*REAL, "vit_small_patch14_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m"])
def test_real_weights(name):
    backbone, image = Backbone(name, "fp32", CPU), picture((90, 120, 30), 0, (300, 260))
    pixels = backbone.preprocessing.normalize([backbone.preprocessing.pixels(image)], CPU)
    with torch.no_grad():
        if name not in REAL:
            expected = timm.create_model(name, pretrained=True, num_classes=0, img_size=224).eval()(pixels)
        else:
            known = name.replace("/", "-") + ("" if "SigLIP" in name else "-quickgelu")
            model, _, transform = open_clip.create_model_and_transforms(
                known, "webli" if "SigLIP" in name else "openai"
            )
            expected = model.eval().encode_image(transform(image)[None])
            if "SigLIP" in name:
                tokenizer = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(f"timm/{known}")
                texts = ["a photo of a dog", "a photo of a snow goose", "a photo of a car"]
                tokens = tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt").input_ids
            else:
                tokens = open_clip.tokenize([template.format(name.replace("_", " ")) for template, name in PROMPTS])
            text = model.encode_text(tokens, normalize=True)
            torch.testing.assert_close(backbone.read_prompts(PROMPTS), text, atol=1e-5, rtol=0)
        torch.testing.assert_close(backbone.image(pixels), F.normalize(expected, dim=-1), atol=1e-5, rtol=0)


def test_folder_spellings_become_words():
    spellings = {
        "Granny-Smith": "Granny Smith",
        "AnnualCrop": "Annual Crop",
        "001.Black_footed_Albatross": "Black footed Albatross",
        "n02085620-Chihuahua": "Chihuahua",
        "n01440764": "tench",
        "iPhone": "iPhone",
        "737-300": "737-300",
        "hard-leaved pocket orchid": "hard-leaved pocket orchid",
    }
    assert {name: spoken(name) for name in spellings} == spellings
    tree = tree_from_paths([["Pear", "Conference"], ["Kiwi"], ["Melon", "melon"]])
    assert [with_kind(tree, leaf) for leaf in tree.leaf_nodes] == ["Conference, a type of Pear", "Kiwi", "melon"]


@pytest.mark.parametrize("chosen", ["tf32", "ieee"])
def test_gpu_convolutions_are_exact_and_the_programs_own_choice_is_restored(request, chosen):
    conv = torch.backends.cudnn.conv
    before, conv.fp32_precision = conv.fp32_precision, chosen
    request.addfinalizer(lambda: setattr(conv, "fp32_precision", before))
    with _without_tf32(torch.device("cuda")):
        assert conv.fp32_precision == "ieee"
    assert conv.fp32_precision == chosen

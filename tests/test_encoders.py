"""The fast towers against open_clip's own."""

import multiprocessing
import socket

import numpy as np
import open_clip
import pytest
import torch

from benchmarks.literal import PlainCoOp
from protect.encoders import linear
from protect.encoders import text as text_module
from protect.encoders.backbone import Backbone
from protect.encoders.pictures import Augmentation
from protect.encoders.pipeline import Pipeline
from protect.encoders.text import Fork, TextPrompt
from protect.trainers.registry import TRAINER_REGISTRY
from tests.support import picture, write_backbone

NAMES = [" ".join(["dog", "Boeing 737", "otter"][: 1 + i % 3] * (1 + i % 5) + [str(i)]) for i in range(77)]
RESNET = {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8, "head_width": 8, "patch_size": None}


def plain(folder):
    return open_clip.create_model(f"local-dir:{folder}").eval()


@pytest.mark.parametrize(
    "changes", [{}, {"quick_gelu": False}, {"vision_cfg": RESNET}], ids=["quick", "gelu", "resnet"]
)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-6), ("bf16", 3e-2)])
def test_features_equal_open_clips(tmp_path, changes, precision, tolerance):
    folder = write_backbone(tmp_path, **changes)
    backbone, model, images = (
        Backbone(str(folder), precision, torch.device("cpu")),
        plain(folder),
        torch.randn(70, 3, 32, 32),
    )
    sentences = [backbone.tokenizer.sentence("a photo of a {}.", name) for name in NAMES]
    with torch.no_grad():
        text = model.encode_text(open_clip.tokenize([f"a photo of a {name}." for name in NAMES]), True)
        torch.testing.assert_close(backbone.text(sentences), text, atol=tolerance, rtol=0)
        torch.testing.assert_close(backbone.text(sentences[:1]), text[:1], atol=tolerance, rtol=0)
        torch.testing.assert_close(backbone.image(images), model.encode_image(images, True), atol=tolerance, rtol=0)


@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("kind", ["shared", "per sentence", "per image", "deep", "fork"])
def test_prompts_and_their_gradients_equal_the_plain_encoders(tiny, backbone, monkeypatch, kind, recomputed):
    if recomputed:
        monkeypatch.setitem(text_module.CHUNK_TOKENS, backbone.device.type, 150)
        monkeypatch.setitem(text_module.KEPT_BYTES, backbone.device.type, 1e6)
    torch.manual_seed(0)
    oracle = PlainCoOp(plain(tiny), 4).to(backbone.device)
    shape = {"per sentence": [77], "per image": [3, 1]}.get(kind, [])
    context, deep, fork = (torch.randn(*lead, 4, 32).to(backbone.device).requires_grad_() for lead in (shape, [], [77]))
    prompt = TextPrompt(context, [deep] if kind == "deep" else [], Fork(2, fork) if kind == "fork" else None)
    actual = backbone.text([backbone.tokenizer.sentence("X X X X {}.", name, 4) for name in NAMES], prompt)
    if kind == "per image":
        expected = torch.stack([oracle.encode_text(NAMES, own[0]) for own in context])
    else:
        expected = oracle.encode_text(NAMES, context, {"deep": {1: deep}, "fork": {2: fork}}.get(kind))
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(actual)
    ours, theirs = (
        torch.autograd.grad(x, [context, deep, fork], weights, materialize_grads=True) for x in (actual, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_packed_weights_change_no_feature_gradient_or_fingerprint(tiny, monkeypatch):
    images, context = torch.randn(3, 3, 32, 32), torch.randn(2, 32, requires_grad=True)
    results, fingerprints = [], []
    for is_packed in (False, True):
        monkeypatch.setattr(linear, "_can_pack", lambda _, answer=is_packed: answer)
        backbone = Backbone(tiny, "fp32", torch.device("cpu"))
        text = backbone.text([backbone.tokenizer.sentence("X X {}.", name, 2) for name in NAMES], TextPrompt(context))
        scores = backbone.image(images) @ text.T
        results.append((scores, torch.autograd.grad(scores.mean(), context)))
        fingerprints.append(backbone.cache("test").path)
        assert backbone.image.blocks[0].qkv.weight.is_mkldnn == is_packed
    torch.testing.assert_close(*results)
    assert len(set(fingerprints)) == 1


def test_the_packed_product_is_used_where_it_works_and_only_there(monkeypatch):
    assert linear._can_pack(torch.float32) == linear.onednn_is_faster(torch.float32)
    monkeypatch.setattr(linear, "_pack", lambda _: torch.ops.mkldnn.withdrawn_in_a_later_release())
    assert not linear._can_pack.__wrapped__(torch.float32)


def test_a_fork_of_no_weight_changes_nothing(backbone):
    sentences = [backbone.tokenizer.sentence("X X {}.", name, 2) for name in NAMES]
    context, tokens = torch.randn(2, 32, device=backbone.device), torch.randn(77, 2, 32, device=backbone.device)
    forked = backbone.text(sentences, TextPrompt(context, fork=Fork(1, tokens, 0.0)))
    torch.testing.assert_close(forked, backbone.text(sentences, TextPrompt(context)))


def test_a_long_name_is_refused_rather_than_cut(backbone):
    assert len(backbone.tokenizer.sentence("X {}.", "dog " * 73, 1)) == 77
    with pytest.raises(ValueError, match="1 tokens too long"):
        backbone.tokenizer.sentence("X {}.", "dog " * 74, 1)


def test_local_weights_keep_their_preprocessing_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    folder = write_backbone(tmp_path, preprocess={"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.6, 0.7]})
    preprocessing = Backbone(str(folder)).preprocessing
    _, _, theirs = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    image = picture((90, 120, 30), 0, (640, 200))
    assert preprocessing.mean == (0.1, 0.2, 0.3)
    torch.testing.assert_close(
        preprocessing.normalize([preprocessing.pixels(image)], torch.device("cpu"))[0], theirs(image)
    )


def test_weights_that_were_downloaded_need_no_network(tmp_path, monkeypatch, backbone):
    repository = tmp_path / "models--someone--tiny"
    write_backbone(repository / "snapshots/abc")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    weights = {"hf_hub": "someone/tiny/", "mean": (0.1, 0.2, 0.3), "resize_mode": "squash"}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(open_clip.pretrained, "hf_hub_download", lambda **_: pytest.fail("it asked the hub"))
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"openai": weights})
    config = open_clip.get_model_config(f"local-dir:{repository}/snapshots/abc")
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config)
    found = Backbone("Tiny")
    assert found.weights_id == backbone.weights_id
    assert (found.preprocessing.mean, found.preprocessing.resize_mode) == ((0.1, 0.2, 0.3), "squash")


def test_weights_trained_with_quick_gelu_get_it_under_any_name(tmp_path, monkeypatch, backbone, tiny):
    weights = {"quick_gelu": True, "file": f"{tiny}/open_clip_model.safetensors"}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"openai": weights})
    config = open_clip.get_model_config(f"local-dir:{write_backbone(tmp_path, quick_gelu=False)}")
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config)
    images = torch.randn(2, 3, 32, 32, device=backbone.device)
    torch.testing.assert_close(Backbone("Tiny", "fp32").image(images), backbone.image(images))


@pytest.mark.parametrize(
    ("name", "message"),
    [("ViT-B/17", "Did you mean"), ("ViT-B-32:x", "laion2b_e16")],
)
def test_backbones_refused_before_any_download(name, message):
    with pytest.raises(ValueError, match=message):
        Backbone(name)


def test_a_resnet_is_refused_where_a_vit_is_needed(tmp_path):
    with pytest.raises(ValueError, match="ViT image tower"):
        TRAINER_REGISTRY.get("MaPLe").method_class(Backbone(str(write_backbone(tmp_path, vision_cfg=RESNET))), ["a"])


def test_a_view_depends_on_its_seed_alone(backbone):
    image, augmentation = picture((9, 90, 200), 0), Augmentation((0.08, 1.0), flip=True)
    first, again, other = (backbone.preprocessing.augmented_pixels(image, augmentation, seed) for seed in "aab")
    assert np.array_equal(first, again)
    assert first.shape == other.shape == (32, 32, 3)
    assert not np.array_equal(first, other)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setenv("PROTECT_CACHE", str(tmp_path / "cache"))
    for index in range(40):
        picture((6 * index, 50, 50), index).save(tmp_path / f"{index}.png")
    return [str(tmp_path / f"{index}.png") for index in range(40)]


def encoded_count(backbone, files):
    """Checks the cache's answer, and returns how many images it had to encode."""
    counts = []
    encode = lambda images: counts.append(len(images)) or backbone.image(images)  # noqa: E731
    pipeline = Pipeline(backbone.preprocessing, backbone.device, encode, backbone.cache("test"))
    images = backbone.preprocessing.normalize(list(map(backbone.preprocessing.pixels, files)), backbone.device)
    tolerance = 1e-5 if backbone.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(torch.cat(list(pipeline.rows(files, 7))), backbone.image(images), atol=tolerance, rtol=0)
    return sum(counts)


def test_the_cache_is_never_stale(tiny, backbone, files, tmp_path):
    assert [encoded_count(backbone, files), encoded_count(backbone, files[::-1])] == [40, 0]
    picture((0, 0, 255), 0).save(files[3])
    assert encoded_count(backbone, files) == 1
    assert encoded_count(Backbone(tiny, "bf16"), files) == 40
    assert encoded_count(Backbone(tiny, "fp32", interpolation="bilinear"), files) == 40
    for seed in (1, 2):  # other weights under one name
        assert encoded_count(Backbone(str(write_backbone(tmp_path / "other", seed)), "fp32"), files) == 40


@pytest.mark.parametrize("kept", [0, 50, 4096, 8192, -1, -100])
def test_the_cache_survives_being_cut_short(backbone, files, kept):
    encoded_count(backbone, files)
    path = backbone.cache("test").path
    path.write_bytes(path.read_bytes()[:kept])
    assert [encoded_count(backbone, files), encoded_count(backbone, files)] == [40, 0]


def fill_cache(tiny, files, barrier):
    backbone = Backbone(tiny, "fp32")
    barrier.wait(60)
    encoded_count(backbone, files)


def test_two_processes_share_the_cache(tiny, backbone, files):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    other = context.Process(target=fill_cache, args=(tiny, files, barrier))
    other.start()
    fill_cache(tiny, files, barrier)
    other.join()
    assert other.exitcode == 0
    assert encoded_count(backbone, files) == 0

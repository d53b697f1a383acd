"""The presets' int8 tower against the fp32 one."""

import math

import pytest
import timm
import torch
import torch.nn.functional as F

import protect
from protect.classifier.tower import Tower
from protect.encoders import int8, quantized
from protect.encoders.backbone import Backbone
from protect.encoders.block import Adapter
from protect.encoders.image import VisionTransformer
from protect.encoders.int8 import Int8Tower, attention_in_base_two
from protect.encoders.quantized import weight_limit
from protect.trainers.inference import stream_inputs
from protect.trainers.registry import TRAINER_REGISTRY
from tests.support import write_backbone

CPU = torch.device("cpu")
KINDS = {
    "clip": {"pre_norm": True},
    "siglip": {"class_token": False, "global_pool": "map"},
    "dinov2": {"init_values": 1.0, "reg_tokens": 2, "no_embed_class": True},
}
pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="int8 needs an x86 CPU"
)


def random_tensors(kind):
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(32, 8, num_classes=0, embed_dim=96, depth=4, num_heads=3, **KINDS[kind])
    return {
        name: torch.randn_like(x) * x[0].numel() ** -0.5
        if x.dim() > 1
        else name.endswith(("weight", "gamma")) + 0.1 * torch.randn_like(x)
        for name, x in model.state_dict().items()
    }


def error(tensors, activation="gelu", channels=slice(None)):
    """The largest relative error of an image's embedding or of a block's features."""
    images = torch.randn(5, 3, 32, 32)
    ours, exact = (
        tower(tensors, torch.float32, 3, activation, 1e-6)(images, pooled_blocks=[0, 2]).view(5, 3, -1)[..., channels]
        for tower in (Int8Tower, VisionTransformer)
    )
    return ((ours - exact).norm(dim=-1) / exact.norm(dim=-1)).max()


def features(tower, files):
    return torch.cat([batch.whole() for batch in tower.batches(files, 8)])


@pytest.fixture
def files(photos):
    return sorted(path for path in (photos / "test").rglob("*") if path.is_file())[::3]


@pytest.fixture
def probing_again():
    weight_limit.cache_clear()
    yield
    weight_limit.cache_clear()


@pytest.mark.parametrize(("kind", "activation"), [("clip", "quick_gelu"), ("siglip", "gelu_tanh"), ("dinov2", "gelu")])
def test_features_are_near_the_exact_ones(kind, activation):
    assert 1e-4 < error(random_tensors(kind), activation) < 0.05


def test_a_huge_channel_does_not_drown_the_others():
    tensors = random_tensors("clip")
    tensors["norm_pre.bias"][0] = 20
    assert error(tensors, channels=slice(1, None)) < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_does_not_depend_on_its_batch(kind):
    tower, images = Int8Tower(random_tensors(kind), torch.float32, 3, "gelu", 1e-6), torch.randn(4, 3, 32, 32)
    others = torch.cat([images[:1], 100 * torch.randn(2, 3, 32, 32), torch.zeros(1, 3, 32, 32)])
    assert torch.equal(tower(images, [1])[0], tower(others, [1])[0])


@pytest.mark.parametrize("offset", [0, 500, -500])
def test_attention_is_right_where_its_exponentials_overflow(offset):
    query, key, value = torch.randn(3, 4, 9, 8, generator=torch.Generator().manual_seed(0))
    query[1, :, 0], key[1, :, 0] = offset, 1
    expected = F.scaled_dot_product_attention(query, key, value, scale=math.log(2))
    torch.testing.assert_close(attention_in_base_two(query, key, value), expected, atol=2e-4, rtol=0)


def test_sums_that_saturate_leave_seven_bits(monkeypatch, probing_again):
    multiply = quantized.ByteLinear._multiply

    def saturating(layer, *arguments):
        is_too_large = layer.scales.min() < 2.0**-14 / 64  # the probe's weights, at more than 64 steps
        return multiply(layer, *arguments) - float(is_too_large)

    monkeypatch.setattr(quantized.ByteLinear, "_multiply", saturating)
    assert weight_limit(torch.float32) == 63


@pytest.mark.parametrize("fault", ["missing", "slow"])
def test_failing_operators_leave_the_plain_tower_and_its_cache(tiny, files, monkeypatch, probing_again, fault):
    if fault == "slow":
        monkeypatch.setattr(quantized, "PROBE_SECONDS", -1)
    else:
        monkeypatch.setattr(torch.ops, "onednn", object())
    asked, plain = (Tower([Backbone(tiny, precision, CPU)]) for precision in ("int8", "auto"))
    assert asked.pipeline(0, True).cache.path == plain.pipeline(0, True).cache.path
    assert torch.equal(*(next(tower.batches(files, 8, cached=False)).rows for tower in (asked, plain)))


def test_int8_features_have_a_cache_of_their_own(tiny, files, tmp_path, monkeypatch):
    def cache_of(name):
        return Tower([Backbone(name, "int8", CPU)]).pipeline(0, True).cache.path

    rounded, plain = (Tower([Backbone(tiny, precision, CPU)]) for precision in ("int8", "auto"))
    assert 0 < (features(rounded, files) - features(plain, files)).abs().max() < 0.2
    assert "image" not in vars(rounded.backbones[0])  # the float tower was never read
    caches = {cache_of(str(write_backbone(tmp_path, seed))) for seed in (1, 2)} | {cache_of(tiny)}
    monkeypatch.setattr(int8, "weight_limit", lambda _: 31)
    assert len(caches | {cache_of(tiny)}) == 4


@pytest.mark.parametrize("trainer", ["CoOp", "KernelHead"])
def test_trainers_keep_their_mathematics(tiny, files, tmp_path, monkeypatch, trainer):
    results = []
    for precision in ("int8", "auto"):
        monkeypatch.setenv("PROTECT_CACHE", str(tmp_path / precision))
        method = TRAINER_REGISTRY.get(trainer).method_class(Backbone(tiny, precision, CPU), ["dog", "cat"])
        results.append(torch.cat(list(stream_inputs(method, list(map(str, files)), 8, 0))))
    assert torch.equal(*results)


def test_adapters_run_in_floating_point(tiny, files):
    adapters = [Adapter(torch.randn(2, 2, 48), 3) for _ in range(3)]
    towers = (Tower([Backbone(tiny, precision, CPU)], adapters) for precision in ("int8", "auto"))
    assert torch.equal(*(next(tower.batches(files, 8, cached=False)).rows for tower in towers))


def test_the_presets_fit_and_run_in_int8_and_answer_alike_in_fp32(tiny, photos, tmp_path):
    protect.fit(photos / "train", backbone=tiny, device="cpu").save(tmp_path / "model")
    model = protect.load(tmp_path / "model", device="cpu")
    assert model.classifier.backbones[0].uses_int8
    protect.fit(photos / "train", backbone=tiny, settings={"MODEL.PRECISION": "auto"}).save(tmp_path / "float")
    assert not protect.load(tmp_path / "float").classifier.backbones[0].uses_int8
    exact = protect.load(tmp_path / "model", settings={"MODEL.PRECISION": "fp32"})
    ours, theirs = ([answer.label for answer in one.predict(photos / "train")] for one in (model, exact))
    assert ours == theirs
    assert len(set(ours)) == 6

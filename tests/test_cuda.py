"""What only a CUDA GPU can show: `ON_GPU=1 bash scripts/test.sh tests/test_cuda.py`."""

import os
import signal
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import protect
from protect.encoders import helpers
from protect.encoders.backbone import Backbone
from protect.trainers.launch import launch
from protect.trainers.native import MethodTrainer
from protect.trainers.registry import TRAINER_REGISTRY
from tests.support import build_trainer, run, write_backbone
from tests.test_backbones import FAMILIES, PROMPTS, write_family
from tests.test_encoders import RESNET
from tests.test_runs import after_step, log_of, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU and ON_GPU=1")

TRAINED = [
    name
    for name in TRAINER_REGISTRY
    if issubclass(kind := TRAINER_REGISTRY.get(name), MethodTrainer)
    and kind.__module__.startswith("protect.")
    and not (kind.method_class.is_zero_shot or name == "KernelHead")
]
CROPS = {"INPUT.TRANSFORMS": ("random_resized_crop", "random_flip")}


@pytest.fixture
def train(settings, tmp_path_factory):
    """Batches of 10, 10 and 4. It returns each step's loss, what was learned, and how often the step's Python ran."""
    settings |= {"OPTIM.NAME": "sgd", "OPTIM.MAX_EPOCH": 4}
    settings |= {"DATALOADER.TRAIN_X.BATCH_SIZE": 10, "DATALOADER.TRAIN_X.DROP_LAST": False}

    def train(name, changes):
        trainer = build_trainer(
            settings | changes | {"TRAINER.NAME": name, "OUTPUT_DIR": tmp_path_factory.mktemp("run")}
        )
        before, measured, calls = trainer.state.tensors(), [], []
        step, forward = trainer.forward_backward, trainer.training_step.forward
        trainer.forward_backward = lambda batch: measured.append(step(batch)) or measured[-1]
        trainer.training_step.forward = lambda *arguments: calls.append(1) or forward(*arguments)
        trainer.train()
        after = trainer.state.tensors()
        learned = torch.cat([(after[key] - tensor).flatten().cpu() for key, tensor in before.items()])
        return [float(one["loss"]) for one in measured], learned, len(calls)

    return train


def assert_same_training(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-3, abs=1e-4)
    assert (actual[1] - expected[1]).norm() < 1e-3 * expected[1].norm()


@pytest.mark.parametrize("views", [{}, CROPS], ids=["cached", "crops"])
@pytest.mark.parametrize("name", TRAINED)
def test_replayed_steps_train_as_plain_ones_do(train, name, views):
    changes = views | {"TRAINER.PROTECT.BETA": 0.5, "TRAINER.DAPT.VIS_DROPOUT": 0.2}
    replayed, plain = (train(name, changes | {"TRAIN.CUDA_GRAPH": replays}) for replays in (True, False))
    assert_same_training(replayed, plain)
    assert (replayed[2], plain[2]) == (5, 12)


@pytest.mark.parametrize("name", [name for name in TRAINED if not name.endswith("_ProTeCt")])
def test_compiled_steps_train_as_plain_ones_do(train, name):
    torch.compiler.reset()  # as in a new process, since PyTorch compiles a function for eight shapes at most
    counters.clear()
    assert_same_training(train(name, {"TRAIN.COMPILE_FROM_STEPS": 12}), train(name, {"TRAIN.CUDA_GRAPH": False}))
    assert counters["stats"]["unique_graphs"] > 1
    assert not counters["graph_break"]


def test_without_a_compiler_a_long_run_goes_on(settings, tmp_path):
    changes = [word for pair in (settings | {"TRAIN.COMPILE_FROM_STEPS": 0}).items() for word in pair]
    caches = {"TRITON_CACHE_DIR": tmp_path / "triton", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
    output = run(sys.executable, "train.py", *changes, CC=tmp_path / "missing", **caches).stdout
    assert "Going on without compiling" in output
    assert "=> result" in output


def test_helpers_change_no_result(train, monkeypatch):
    monkeypatch.setattr(helpers, "CALLS_WITHOUT_HELP", 0)
    helpers._idle_helpers.cache_clear()
    assert_same_training(*(train("MaPLe", CROPS | {"DATALOADER.NUM_WORKERS": count}) for count in (8, 0)))
    assert helpers._idle_helpers(os.getpid())


@pytest.mark.parametrize("name", TRAINED)
def test_a_gpu_trains_as_a_cpu_does(train, name):
    without_draws = {"TRAINER.PROTECT.BETA": 0, "TRAINER.LORA.PATCH_SHARE": 1}  # each device has its own generator
    assert_same_training(train(name, without_draws), train(name, without_draws | {"USE_CUDA": False}))


@pytest.mark.parametrize("devices", [(True, True), (True, False), (False, True)], ids=str)
def test_a_run_resumes_on_either_device(settings, tmp_path, devices):
    settings |= CROPS | {"TRAINER.PROTECT.BETA": 0.5 * all(devices), "OPTIM.NAME": "sgd"}
    launch(settings | {"OUTPUT_DIR": tmp_path / "whole"})
    with pytest.raises(KeyboardInterrupt):
        trainer = build_trainer(settings | {"USE_CUDA": devices[0]})
        after_step(trainer, 4, lambda: signal.raise_signal(signal.SIGINT)).train()
    launch(settings | {"USE_CUDA": devices[1]})
    assert "Resuming after step 5 of 9" in log_of(settings)
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"))


@pytest.mark.parametrize("trainer", ["KernelHead", "LoRAHead", "CoOp_ProTeCt", "VPT"])
def test_a_model_fitted_on_a_gpu_answers_alike_on_a_cpu(tiny, photos, tmp_path, trainer):
    fp32 = {"MODEL.PRECISION": "fp32"}
    model = protect.fit(photos / "train", backbone=tiny, trainer=trainer, settings=fp32 | {"OPTIM.MAX_EPOCH": 2})
    model.save(tmp_path / "model")
    models = [model, *(protect.load(tmp_path / "model", settings=fp32, device=name) for name in ("cuda", "cpu"))]
    assert [one.classifier.backbones[0].device.type for one in models] == ["cuda", "cuda", "cpu"]
    fitted, *opened = ([result.probability for result in one.predict(photos / "test")] for one in models)
    assert opened == [pytest.approx(fitted, abs=1e-3)] * 2


@pytest.mark.parametrize("family", [*FAMILIES, "ResNet"])
@torch.no_grad()
def test_every_family_of_backbone(tmp_path, family):
    folder = tmp_path / "backbone"
    write_backbone(folder, vision_cfg=RESNET) if family == "ResNet" else write_family(folder, family)

    def features(precision, device):
        backbone = Backbone(str(folder), precision, torch.device(device))
        images = torch.randn(3, 3, *backbone.preprocessing.size, generator=torch.Generator().manual_seed(0))
        return torch.cat([backbone.image(images.to(device)), backbone.read_prompts(PROMPTS)]).cpu()

    expected = features("fp32", "cpu")
    torch.testing.assert_close(features("fp32", "cuda"), expected, atol=1e-3, rtol=0)
    assert F.cosine_similarity(features("bf16", "cuda"), expected).min() > 0.995

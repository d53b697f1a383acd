"""The tracing of a step's blocks, which needs no GPU. test_cuda.py has the kernels."""

from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks.gpu import Trial
from protect.encoders.backbone import Backbone
from protect.encoders.linear import use_plain_products
from protect.trainers import compiling


@pytest.fixture
def backbone(tiny):
    backbone = Backbone(tiny, "fp32")
    for tower in (backbone.text, backbone.image):
        use_plain_products(tower)
    torch.compiler.reset()
    counters.clear()
    yield backbone
    compiling._compiled_forward.cache_clear()


@pytest.mark.parametrize("name", ["ProGrad", "MaPLe"])
def test_blocks_are_compiled_for_the_step_alone(backbone, name, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    trial = Trial(name, backbone)
    expected = trial.run()
    torch.testing.assert_close(compiling.compiled_blocks(backbone)(trial.run)(), expected)
    graphs = counters["stats"]["unique_graphs"]
    assert graphs > 1
    assert not counters["graph_break"]
    torch.compiler.reset()
    trial.run()
    assert counters["stats"]["unique_graphs"] == graphs


def test_a_compiler_that_fails_is_done_without(backbone, monkeypatch, capsys):
    def broken(*_):
        raise FileNotFoundError("no C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    trial = Trial("CoOp", backbone)
    torch.testing.assert_close(compiling.compiled_blocks(backbone)(trial.run)(), trial.run())
    assert "Going on without compiling" in "".join(capsys.readouterr())

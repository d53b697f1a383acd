"""Each method's parameters, FLOPs and time for a test batch, as in the TCP supplement's Table 2."""

import time
from argparse import Namespace
from collections.abc import Callable

import torch
from open_clip import IMAGENET_CLASSNAMES
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from protect.configs.merge import BUNDLED, flatten, read_settings
from protect.encoders.backbone import Backbone
from protect.terminal import format_table
from protect.trainers.config import build_config
from protect.trainers.inference import Scorer
from protect.trainers.method import Method
from protect.trainers.registry import TRAINER_REGISTRY

NAMES = IMAGENET_CLASSNAMES[::10]
RECIPES = {
    "ZeroshotCLIP": "CoOp/vit_b16",
    "CoOp": "CoOp/vit_b16_ctxv1",
    "CoCoOp": "CoCoOp/vit_b16_c4_ep10_batch1_ctxv1",
    "KgCoOp": "KgCoOp/vit_b16_ep100_ctxv1",
    "ProGrad": "ProGrad/rn50",
    "TCP": "TCP/vit_b16_ep100_ctxv1",
    "MaPLe": "MaPLe/vit_b16_c2_ep5_batch4_2ctx",
    "PromptSRC": "PromptSRC/vit_b16_c2_ep20_batch4_4+4ctx",
    "DAPT": "DAPT/vit_b16",
}


def count_flops(work: Callable[[], object]) -> int:
    """Of matrix products, at two a multiply-add."""

    def packed_product(x: torch.Size, *_: object, out_shape: torch.Size, **__: object) -> int:
        return 2 * x[-1] * out_shape.numel()

    def cpu_attention(query: torch.Size, key: torch.Size, *_: object, **__: object) -> int:
        return 4 * query.numel() * key[-2]

    formulas = {
        torch.ops.mkldnn._linear_pointwise: packed_product,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: cpu_attention,
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        work()
    return counter.get_total_flops()


@torch.no_grad()
def _measure(method: Method, images: Tensor) -> list[str]:
    def classify() -> None:
        scorer(images if method.prompts_images else method.frozen_features(images)).sum().item()

    text_flops = count_flops(lambda: method.encode_names(NAMES))
    scorer = Scorer(method, NAMES)
    batch_flops, started = count_flops(classify), time.perf_counter()
    classify()
    milliseconds = 1000 * (time.perf_counter() - started)
    learned = sum(parameter.numel() for parameter in method.parameters())
    return [f"{learned:,}", f"{text_flops / 1e9:.1f}", f"{batch_flops / 1e9:.1f}", f"{milliseconds:.0f}"]


def run(arguments: Namespace) -> None:
    backbone = Backbone(arguments.backbone)
    images = torch.randn(arguments.batch_size, 3, *backbone.preprocessing.size, device=backbone.device)
    rows = []
    for name, recipe in RECIPES.items():
        settings = read_settings(BUNDLED / "trainers" / f"{recipe}.yaml") | {"TRAINER.NAME": name, "SEED": 0}
        try:
            method_class = TRAINER_REGISTRY.get(name).method_class
            method = method_class.from_settings(dict(flatten(build_config(settings))), backbone, NAMES)
        except ValueError as error:
            print(f"{name} is left out: {error}")
        else:
            rows.append([name, *_measure(method, images)])
    print(f"{backbone.name}, {backbone.dtype} on {backbone.device}: {len(NAMES)} classes, batches of {len(images)}")
    print(format_table(["method", "learnable parameters", "names, GFLOPs once", "batch, GFLOPs", "batch, ms"], rows))

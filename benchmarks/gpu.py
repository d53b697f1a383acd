"""`python -m benchmarks.gpu`: check each method against the CPU, then time ImageNet's step and its images.

The weights are random and the tree is made up, so it needs no network and no data.
"""

import json
import os
import random
import sys
import traceback
import warnings
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import open_clip
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.gpu_images import made_up_files, race
from benchmarks.literal import PlainCoOp
from benchmarks.measure import seconds
from benchmarks.steps import literal_step
from protect.encoders.backbone import Backbone
from protect.encoders.linear import use_plain_products
from protect.hierarchy.cuts import evaluation_cuts
from protect.hierarchy.metrics import judge
from protect.hierarchy.tree import ROOT, ROOT_NAME, Tree
from protect.trainers.compiling import compiled_blocks
from protect.trainers.inference import NodeScorer
from protect.trainers.loading import TWIN_SUFFIX
from protect.trainers.method import Shots
from protect.trainers.methods.coop import CoOp
from protect.trainers.objectives import ProTeCt
from protect.trainers.registry import TRAINER_REGISTRY
from protect.trainers.replay import ReplayedStep, Tensors
from protect.trainers.step import TrainingStep

CPU = torch.device("cpu")
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15}  # of the difference's norm, over the reference's
BATCH, RECIPE_STEPS = 8, 60_000  # ImageNet's recipe: 30 epochs of 16,000 images
TWO_BLOCK_PROMPTS = {
    **{f"TRAINER.{name}.PROMPT_DEPTH_{tower}": 2 for name in ("IVLP", "PROMPTSRC") for tower in ("TEXT", "VISION")},
    "TRAINER.MAPLE.PROMPT_DEPTH": 2,
    "TRAINER.VPT.PROMPT_DEPTH_VISION": 2,
}
# Prompts that fit the miniature, and no random choice of patches.
SETTINGS = TWO_BLOCK_PROMPTS | {"TRAINER.TCP.BLOCK": 1, "TRAINER.LORA.PATCH_SHARE": 1}


class Scale(NamedTuple):
    architecture: dict[str, Any]
    leaves: int
    inner_nodes: int
    timed_steps: int
    compiler: str
    images: int
    workers: Sequence[int]


FULL = Scale(open_clip.get_model_config("ViT-B-16-quickgelu"), 1000, 367, 200, "inductor", 20_000, (8, 16))
MINIATURE = Scale(
    {
        "embed_dim": 24,
        "vision_cfg": {"image_size": 32, "layers": 2, "width": 48, "head_width": 16, "patch_size": 8},
        "text_cfg": {"width": 32, "heads": 2, "layers": 2},
    },
    leaves=20,
    inner_nodes=7,
    timed_steps=2,
    compiler="aot_eager",
    images=4,
    workers=[2],
)


class Finding(NamedTuple):
    figures: str
    holds: bool = True


Check = tuple[str, Callable[[], Finding]]


def write_random_backbone(folder: Path, architecture: dict[str, Any]) -> str:
    folder.mkdir()
    save_file(open_clip.CLIP(**architecture).state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": architecture}))
    return str(folder)


def made_up_tree(leaves: int, inner_nodes: int) -> Tree:
    """Over ImageNet's class names, so that its texts are of the usual lengths."""
    draw, names = random.Random(0), open_clip.IMAGENET_CLASSNAMES[:leaves]
    parents = [ROOT, *(draw.randrange(node) for node in range(1, inner_nodes + 1))]
    parents += [1 + leaf % inner_nodes for leaf in range(leaves)]
    return Tree(parents, [ROOT_NAME, *(name.split()[-1] for name in names[:inner_nodes]), *names])


def difference(actual: Tensor, reference: Tensor) -> float:
    return ((actual.cpu() - reference.cpu()).norm() / reference.cpu().norm()).item()


def gradient_of(step: TrainingStep) -> Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in step.parameters if parameter.grad is not None])


def count_waits(work: Callable[[], object]) -> int:
    """How often the host stops for the GPU, as far as PyTorch notices."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught or ())


class Trial:
    """One method on one backbone, from the same draws on any device."""

    def __init__(self, name: str, backbone: Backbone) -> None:
        torch.manual_seed(0)
        device, tree = backbone.device, made_up_tree(6, 3)
        self.cuts, self.tree = evaluation_cuts(tree).to(device), tree.to(device)
        images = torch.randn(len(self.cuts), 3, *backbone.preprocessing.size).to(device)  # one for each cut
        self.labels = torch.randint(len(tree.leaves), [len(images)]).to(device)
        self.targets = tree.leaves[self.labels]

        method = TRAINER_REGISTRY.get(name).method_class.from_settings(SETTINGS, backbone, tree.leaf_texts)
        with torch.no_grad():
            self.frozen = method.frozen_features(images)
            self.inputs = images if method.prompts_images else self.frozen
            shots = Shots(tree, self.labels, self.targets, lambda: self.frozen, lambda: iter([self.inputs]))
            method.before_training(shots)
        self.step, self.scorer = TrainingStep(method, ProTeCt(tree)), NodeScorer(method, tree)

    def run(self) -> dict[str, Tensor]:
        logits, step = self.scorer(self.inputs), self.step
        judge(self.tree, logits, self.targets, self.cuts)
        if not step.parameters:
            return {"logits": logits[:, 1:]}
        measured = step.backward(*step.forward(self.inputs, self.labels, self.targets, self.cuts, lambda: self.frozen))
        return {"logits": logits[:, 1:], "loss": measured["loss"], "gradient": gradient_of(step)}


def against_the_cpu(name: str, reference: Backbone, backbones: Sequence[Backbone]) -> Finding:
    expected, figures, holds = Trial(name, reference).run(), [], True
    for backbone in backbones:
        trial = Trial(name, backbone)
        errors = {key: difference(actual, expected[key]) for key, actual in trial.run().items()}
        holds &= all(error <= TOLERANCES[backbone.dtype] for error in errors.values())
        figures.append(f"{backbone.dtype}: " + ", ".join(f"{key} {error:.1e}" for key, error in errors.items()))
        if backbone.device.type == "cuda" and (waits := count_waits(trial.run)):
            figures.append(f"{waits} waits for the device")
            holds = False
    return Finding("; ".join(figures), holds)


def pace(run: Callable[[], object], steps: int) -> str:
    """The device is waited for only after the last step, as in training."""
    setup = seconds(run, 1, 0) + seconds(run, 1, 0)
    each = seconds(lambda: [run() for _ in range(steps)], 1, 0) / steps
    return (
        f"{1000 * each:.2f} ms a step, {each * RECIPE_STEPS / 60:.1f} minutes for {RECIPE_STEPS:,}, after {setup:.0f} s"
    )


def time_ours(
    backbone: Backbone, tree: Tree, steps: int, as_graph: bool = False, by_block: bool = False, compiler: str = ""
) -> Finding:
    """With new labels and a new cut at each step. Its last gradient must be the eager one.

    It is compiled `by_block` as in training, or whole by a `compiler`.
    """
    method, objective = CoOp(backbone, tree.leaf_texts).to(backbone.device), ProTeCt(tree, ncl_weight=1)
    step, optimizer = TrainingStep(method, objective), torch.optim.SGD(method.parameters(), 1e-4)
    features = F.normalize(torch.randn(BATCH, backbone.dim, device=backbone.device))
    batch: Tensors = {}

    def draw() -> None:
        labels = torch.randint(len(tree.leaves), [BATCH], device=backbone.device)
        batch.update(labels=labels, cuts=objective.draw_cuts(labels))

    def differentiate(forward: Callable[..., Any], batch: Tensors) -> Tensors:
        labels = batch["labels"]
        return step.backward(*forward(features, labels, tree.leaves[labels], batch["cuts"], lambda: features))

    draw()
    differentiate(step.forward, batch)  # which prepares the names
    forward = torch.compile(step.forward, fullgraph=True, backend=compiler) if compiler else step.forward
    plain: Callable[[Tensors], Tensors] = partial(differentiate, forward)
    plain = compiled_blocks(backbone)(plain) if by_block else plain
    work = ReplayedStep(plain, step.parameters) if as_graph else plain

    def run() -> None:
        optimizer.step()
        draw()
        work(batch)

    figures = pace(run, steps)
    if not (compiler or as_graph):
        return Finding(figures)
    gradient = gradient_of(step)
    differentiate(step.forward, batch)
    error = difference(gradient, gradient_of(step))
    return Finding(f"{figures}; gradient {error:.1e}", error <= TOLERANCES[backbone.dtype])


def time_literal(backbone: Backbone, tree: Tree, steps: int) -> Finding:
    clip = open_clip.create_model(f"local-dir:{backbone.name}").eval().to(backbone.device, backbone.dtype)
    return Finding(pace(literal_step(PlainCoOp(clip), tree, BATCH), steps))


def time_images(backbone: Backbone, files: Sequence[Path], workers: int) -> Finding:
    figures, ours, theirs = race(backbone, files, workers)
    error = difference(ours, theirs)
    return Finding(f"{figures}; features {error:.1e}", error <= TOLERANCES[backbone.dtype])


def checks(weights: str, scale: Scale, device: torch.device) -> Iterator[Check]:
    """Those that may take long, or leave the device unusable, come last."""
    reference = Backbone(weights, "fp32", CPU)
    backbones = [Backbone(weights, precision, device) for precision in ("fp32", "bf16")]
    for backbone in backbones:
        use_plain_products(backbone.text)
        use_plain_products(backbone.image)
    for name in TRAINER_REGISTRY:
        if not name.endswith(TWIN_SUFFIX) and hasattr(TRAINER_REGISTRY.get(name), "method_class"):
            yield name, partial(against_the_cpu, name, reference, backbones)

    with made_up_files(scale.images) as files:
        for workers in scale.workers:
            yield f"images, {workers} workers", partial(time_images, backbones[-1], files, workers)

    tree, on_gpu = made_up_tree(scale.leaves, scale.inner_nodes).to(device), device.type == "cuda"
    ours = partial(time_ours, backbones[-1], tree, scale.timed_steps)
    yield "step, eager", ours
    yield "step, literal", partial(time_literal, backbones[-1], tree, max(1, scale.timed_steps // 20))
    if on_gpu:
        yield "step, CUDA graph", partial(ours, as_graph=True)
        yield "step, blocks compiled too", partial(ours, as_graph=True, by_block=True)
    yield "step, compiled whole", partial(ours, as_graph=on_gpu, compiler=scale.compiler)


def report(name: str, check: Callable[[], Finding]) -> bool:
    try:
        figures, holds = check()
    except RuntimeError as error:  # the other checks may still run
        traceback.print_exc()
        figures, holds = type(error).__name__, False
    print(f"{'ok' if holds else 'FAILED':6}  {name:31}  {figures}", flush=True)
    return holds


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--miniature", action="store_true", help="a tiny model and tree, on the CPU if there is no GPU")
    scale = MINIATURE if parser.parse_args(argv).miniature else FULL
    device = torch.device("cuda", 0) if torch.cuda.is_available() else CPU
    if device == CPU and scale is FULL:
        parser.error("PyTorch finds no GPU. --miniature runs on a CPU.")
    hardware = "CPU" if device == CPU else torch.cuda.get_device_name(device)
    print(f"{hardware}, torch {torch.__version__}. Timed: CoOp_ProTeCt, {scale.leaves:,} leaves, batch {BATCH}, bf16")

    torch.manual_seed(0)
    with TemporaryDirectory() as scratch:
        os.environ["PROTECT_CACHE"] = scratch
        weights = write_random_backbone(Path(scratch) / "backbone", scale.architecture)
        results = [report(name, check) for name, check in checks(weights, scale, device)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())

"""Training steps against plain PyTorch and against the authors' loop, at equal precision."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from statistics import fmean
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.literal import PlainCoOp, PlainMaPLe, PlainTree
from benchmarks.measure import DATA, PRECISION, Row, busy_process, faster, process, seconds
from protect.costs import count_flops
from protect.datasets.published import Published
from protect.encoders.backbone import Backbone
from protect.encoders.crowding import sharing_cores
from protect.encoders.linear import FrozenLinear
from protect.hierarchy.tree import Tree
from protect.trainers.objectives import CrossEntropy, ProTeCt
from protect.trainers.registry import TRAINER_REGISTRY
from protect.trainers.step import TrainingStep

PLAIN_CHUNK = 100


@cache
def backbone() -> Backbone:
    return Backbone("ViT-B/16", PRECISION)


@cache
def plain_clip() -> Any:
    return open_clip.create_model("ViT-B-16-quickgelu", "openai").eval().to(backbone().device, backbone().dtype)


def published_tree(name: str) -> Tree:
    return Published(DATA, name).tree.to(backbone().device)


def pixels(count: int) -> Tensor:
    return torch.randn(count, 3, 224, 224, device=backbone().device)


def our_step(name: str, objective: CrossEntropy, batch: int, cached: bool = True, **options: Any) -> Callable[[], None]:
    """A whole step, with new labels and a new cut at each call."""
    tree, device = objective.tree, backbone().device
    method = TRAINER_REGISTRY.get(name).method_class(backbone(), tree.leaf_texts, **options).to(device)
    step, optimizer = TrainingStep(method, objective), torch.optim.SGD(method.parameters(), 1e-4)
    images, features = pixels(batch), F.normalize(torch.randn(batch, backbone().dim, device=device))

    def run() -> None:
        labels = torch.randint(len(tree.leaves), (batch,), device=device)
        inputs = images if method.prompts_images else features if cached else method.frozen_features(images)
        step(inputs, labels, tree.leaves[labels], lambda: features)
        optimizer.step()

    return run


def literal_step(model: PlainCoOp, tree: Tree, batch: int) -> Callable[[], None]:
    plain, device = PlainTree(tree.parents, tree.leaf_nodes), tree.leaves.device
    images = torch.randn(batch, 3, *model.clip.visual.image_size, device=device)
    model.to(device)(images[:1], ["warm up"]).sum().backward()

    def run() -> None:
        leaves = tree.leaves[torch.randint(len(tree.leaves), (batch,))].tolist()
        cut = plain.cut((torch.rand(len(tree)) < 0.1).tolist())
        dtl, ncl = plain.losses(lambda x, nodes: model(x, [tree.texts[node] for node in nodes]), images, leaves, cut)
        (dtl + 0.5 * ncl).backward()

    return run


@cache
def plain_text_seconds(names: Sequence[str], n_ctx: int, class_aware: bool = False) -> float:
    """Forward and backward, a chunk of names at a time: 1,000 at once need some 14 GB."""
    device = backbone().device
    model, meta_net = PlainCoOp(plain_clip(), n_ctx).to(device), nn.Linear(512, n_ctx * 512).to(device)

    def run(count: int = len(names)) -> None:
        for start in range(0, count, PLAIN_CHUNK):
            chunk = names[start : start + PLAIN_CHUNK]
            tokens = meta_net(torch.ones(len(chunk), 512, device=device)).unflatten(1, (n_ctx, -1))
            model.encode_text(chunk, deep={8: tokens} if class_aware else None).sum().backward()

    run(PLAIN_CHUNK)
    return seconds(run, 1, 0)


def plain_image_seconds(batch: int) -> float:
    model, images = PlainCoOp(plain_clip()), pixels(batch)
    return seconds(lambda: model.encode_image(images), 2)


def product_rate() -> float:
    """The best of PyTorch's and oneDNN's matrix products, in FLOP/s."""
    x, weight = (torch.randn(rows, 2048).to(backbone().device, backbone().dtype) for rows in (1024, 2048))
    layer = FrozenLinear(weight, weight[0], backbone().dtype)
    return 2 * x.numel() * len(weight) / min(seconds(lambda: layer(x), 20), seconds(lambda: F.linear(x, weight), 20))


def coop_protect() -> Iterator[Row]:
    tree = published_tree("cifar100")
    step = our_step("CoOp", ProTeCt(tree), 128)
    seconds(step, 3, 0)
    # Each cut has its own cost, so the steps that are counted are the ones that were timed.
    with torch.random.fork_rng():
        ours = seconds(step, 30, 0)
    rate, peak = fmean(count_flops(step) for _ in range(30)) / ours, product_rate()
    literal = seconds(literal_step(PlainCoOp(plain_clip()), tree, 128), 1, 0)
    yield faster("CoOp_ProTeCt step, CIFAR-100, batch 128, features cached", ours, literal, "literal")
    yield Row(
        "... its matrix products", f"{rate / 1e9:.0f} GFLOP/s", f"{peak / 1e9:.0f} GFLOP/s, peak", f"{rate / peak:.0%}"
    )
    images = pixels(32)
    features = 50 * seconds(lambda: backbone().image(images), 2)
    yield faster("... its 1,600 features, once (from batches of 32)", features, 50 * plain_image_seconds(32), "plain")


def crowded() -> Iterator[Row]:
    step, threads = our_step("CoOp", ProTeCt(published_tree("cifar100")), 128), torch.get_num_threads()

    def same_steps() -> float:
        with torch.random.fork_rng():
            return seconds(step, 15, 4)

    with sharing_cores(), busy_process():
        busy = same_steps()
    torch.set_num_threads(1)
    alone = same_steps()
    torch.set_num_threads(threads)
    yield faster("CoOp_ProTeCt step, CIFAR-100, beside one busy process", busy, alone, "one quiet thread")


def maple_protect() -> Iterator[Row]:
    tree = published_tree("cifar100")
    ours = seconds(our_step("MaPLe", ProTeCt(tree), 8, depth=3), 6)
    literal = seconds(literal_step(PlainMaPLe(plain_clip()), tree, 8), 3, 0)
    yield faster("MaPLe_ProTeCt step, CIFAR-100, batch 8", ours, literal, "literal")


def imagenet_steps() -> float:
    return seconds(our_step("CoOp", ProTeCt(published_tree("imagenet"), ncl_weight=1), 8), 15)


def imagenet() -> Iterator[Row]:
    names = tuple(published_tree("imagenet").leaf_texts)
    flat, text = CrossEntropy(Tree.flat(names).to(backbone().device)), plain_text_seconds(names, 16)
    yield faster(
        "CoOp_ProTeCt step, ImageNet tree, batch 8", imagenet_steps(), text + plain_image_seconds(8), "plain CoOp"
    )
    _, peak = process("-c", "from benchmarks import steps; steps.imagenet_steps()")
    yield Row("... its peak memory", f"{peak:.2f} GB", "", "")
    ours = seconds(our_step("CoOp", flat, 32, cached=False), 2)
    yield faster("CoOp step, 1,000 classes, batch 32, images encoded", ours, text + plain_image_seconds(32), "plain")
    for name in ("KgCoOp", "TCP"):
        ours, plain = seconds(our_step(name, flat, 32, n_ctx=4), 3), plain_text_seconds(names, 4, name == "TCP")
        yield faster(f"{name}, text side of a step, 1,000 classes", ours, plain, "plain")


def cocoop() -> Iterator[Row]:
    names = tuple(published_tree("cifar100").leaf_texts)
    flat = CrossEntropy(Tree.flat(names).to(backbone().device))
    ours = seconds(our_step("CoCoOp", flat, 1, cached=False, n_ctx=4), 10)
    yield faster(
        "CoCoOp step, 100 classes, batch 1", ours, plain_text_seconds(names, 4) + plain_image_seconds(1), "plain"
    )


def wide_step() -> None:
    """The worst case: every name is needed, as under a batch that covers the tree."""
    words = open_clip.IMAGENET_CLASSNAMES
    names = ["root", *words[:200], *(f"{words[i % 1000]} {words[i // 1000]}" for i in range(20_000))]
    tree = Tree([0] * 201 + [1 + leaf % 200 for leaf in range(20_000)], names).to(backbone().device)
    our_step("CoOp", ProTeCt(tree, beta=0), 32)()


def wide() -> Iterator[Row]:
    elapsed, peak = process("-c", "from benchmarks import steps; steps.wide_step()")
    yield Row("CoOp_ProTeCt step over all of 20,000 leaves, whole process", f"{peak:.2f} GB, {elapsed:.0f} s", "", "")

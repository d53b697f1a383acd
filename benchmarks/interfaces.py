"""Prediction and evaluation as users run them, and how the tree operations scale."""

import os
import random
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from unittest import mock

import open_clip
import torch
from PIL import Image, ImageOps
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import protect
from benchmarks.measure import DATA, Row, faster, process, seconds, write_photos
from benchmarks.steps import backbone, published_tree
from protect.encoders.entries import View
from protect.encoders.pictures import Augmentation
from protect.encoders.pipeline import Pipeline
from protect.hierarchy.cuts import sample_cuts
from protect.hierarchy.metrics import judge
from protect.hierarchy.tree import Tree
from protect.trainers.evaluation import Evaluator
from protect.trainers.inference import stream_inputs
from protect.trainers.objectives import ProTeCt
from protect.trainers.registry import TRAINER_REGISTRY

CAMERA_PHOTOS, CAMERA_SIZE = 100, (4032, 3024)
BASELINE_BACKBONE = "ViT-B/16"  # that of the loop below, and not the default of `fit`
PLAIN_LOOP = """
import sys, pathlib, open_clip, torch
from PIL import Image
model, _, preprocess = open_clip.create_model_and_transforms("ViT-B-16-quickgelu", "openai")
root = pathlib.Path(sys.argv[1])
files, names = sorted(root.rglob("*.jpg")) if root.is_dir() else [root], sys.argv[2:]
with torch.no_grad():
    text = model.eval().encode_text(open_clip.tokenize([f"a photo of a {name}." for name in names]), True)
    for start in range(0, len(files), 32):
        images = torch.stack([preprocess(Image.open(file)) for file in files[start : start + 32]])
        print(*(model.encode_image(images, True) @ text.T).argmax(1).tolist())
"""
# Loading the weights has a peak of its own, which would hide any growth beneath it. Linux lets it be reset.
AFTER_LOADING = """
import pathlib, sys, protect
model, folder = protect.load(sys.argv[1]), sys.argv[3]
pathlib.Path("/proc/self/clear_refs").write_text("5")
model.evaluate(folder) if sys.argv[2] == "evaluate" else all(model.stream(folder))
"""


def predict() -> Iterator[Row]:
    with TemporaryDirectory() as name, mock.patch.dict(os.environ, PROTECT_CACHE=name):
        folder, model = Path(name, "camera"), Path(name, "model")
        write_photos(folder, CAMERA_PHOTOS, CAMERA_SIZE)
        protect.fit(folder, shots=2, backbone=BASELINE_BACKBONE).save(model)
        names, one = [path.name for path in folder.iterdir()], next(folder.rglob("*.jpg"))
        for work, images in ((f"{CAMERA_PHOTOS} 12-megapixel JPEGs", folder), ("one image", one)):
            ours = process("-m", "protect", "predict", model, images)
            plain = process("-c", PLAIN_LOOP, images, *names)
            yield faster(f"`protect predict`, {work}, whole process", ours[0], plain[0], "open_clip in fp32")


def crops() -> Iterator[Row]:
    """Of a 50-epoch run with CoOp's crops: all that comes before the tower, against that and the tower."""
    tower, crop, epochs = backbone(), Augmentation((0.08, 1.0), flip=True), 50
    with TemporaryDirectory() as name:
        write_photos(Path(name), 16, CAMERA_SIZE)
        files, pixels = sorted(Path(name).rglob("*.jpg")), Pipeline(tower.preprocessing, tower.device)

        def epoch(pipeline: Pipeline) -> None:
            list(pipeline.batches([View(file, crop, str(random.random())) for file in files * 4], 32))

        first = seconds(lambda: list(pixels.batches([View(file, crop, "") for file in files], 32)), 1, 0) * 4
        later, whole = (seconds(partial(epoch, each), 2) for each in (pixels, replace(pixels, encode=tower.image)))
    decoding = first + (epochs - 1) * later
    share = decoding / (decoding + epochs * (whole - later))
    yield Row("Decoding 12-megapixel JPEGs for random crops, 50 epochs", f"{share:.0%} of the encoding", "", "")


def accuracy() -> Iterator[Row]:
    """What reduced decoding and precision cost: zero-shot, on an ImageNet image a class enlarged to camera size."""
    classes = sorted((DATA / "imagenet/images/val").iterdir())
    truth = [name.lower() for name in open_clip.IMAGENET_CLASSNAMES]
    names = list(dict.fromkeys(truth))
    with TemporaryDirectory() as folder, mock.patch.dict(os.environ, PROTECT_CACHE=folder):
        for source in classes:
            with Image.open(min(source.iterdir())) as image:
                large = ImageOps.cover(image.convert("RGB"), (CAMERA_SIZE[1],) * 2)
            large.save(Path(folder, f"{source.name}.jpg"), quality=90)
        model = protect.fit(tree=Tree.flat(names), backbone=BASELINE_BACKBONE)
        ours = [result.label for result in model.predict(folder)]
        printed = subprocess.check_output([sys.executable, "-c", PLAIN_LOOP, folder, *names])
    plain = [names[int(index)] for index in printed.split()]

    def agreement(first: list[str], second: list[str]) -> float:
        return 100 * fmean(one == other for one, other in zip(first, second, strict=True))

    yield Row(
        f"`predict`'s accuracy on {len(classes):,} enlarged ImageNet images",
        f"{agreement(ours, truth):.1f}%",
        f"{agreement(plain, truth):.1f}%, open_clip in fp32",
        f"{agreement(ours, plain):.1f}% the same answers",
    )


def memory() -> Iterator[Row]:
    with TemporaryDirectory() as name, mock.patch.dict(os.environ, PROTECT_CACHE=name):
        few, many, model = (Path(name, part) for part in ("few", "many", "model"))
        write_photos(few, 150, (320, 240))
        write_photos(many, 1500, (320, 240))
        protect.fit(few, shots=2, backbone="ViT-B/32").save(model)
        for command in ("predict", "evaluate"):
            small, large = (process("-c", AFTER_LOADING, model, command, folder)[1] for folder in (few, many))
            yield Row(
                f"`{command}` on 1,500 images, ViT-B/32, once loaded",
                f"{large:.2f} GB",
                f"{small:.2f} GB on 150",
                f"{large / small:.2f}×",
            )


def evaluation() -> Iterator[Row]:
    """Evaluation is timed on cached features, which is all that it adds to the pass that encodes them."""
    tree = published_tree("cifar100")
    method = TRAINER_REGISTRY.get("CoOp").method_class(backbone(), tree.leaf_texts).to(backbone().device)
    with TemporaryDirectory() as name, mock.patch.dict(os.environ, PROTECT_CACHE=name):
        write_photos(Path(name), 400, (320, 240))
        paths = list(map(str, Path(name).rglob("*.jpg")))
        one_pass = seconds(lambda: list(stream_inputs(method, paths, 100, 4)), 1, 0)
        evaluator, targets = Evaluator(tree, sample_cuts(tree, 0.3, 25), 100), tree.leaves.repeat(4)
        both = one_pass + seconds(lambda: evaluator.evaluate(method, paths, targets), 1, 0)
    yield Row(
        "Leaf accuracy, HCA and MTA, 400 images",
        f"{both:.3g} s",
        f"{one_pass:.3g} s, one pass",
        f"{both / one_pass:.3f}×",
    )


class PeakBytes(TorchDispatchMode):
    """The most memory that the tensors made under it hold at once."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self._live = {storage: size for storage, size in self._live.items() if not storage.expired()}
            self._live[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self._live.values()))
        return result


def _tree_cost(nodes: int) -> tuple[float, int]:
    tree = Tree([0, *(int(torch.randint(node, ())) for node in range(1, nodes))], [""] * nodes).to(backbone().device)
    objective, targets = ProTeCt(tree), tree.leaves[torch.randint(len(tree.leaves), (32,))]
    logits = torch.randn(32, nodes, device=backbone().device, requires_grad=True)

    def work() -> None:
        terms = objective.terms(logits, targets, objective.draw_cuts(targets))
        (terms["dtl"].value + terms["ncl"].value).backward()
        judge(tree, logits.detach(), targets, sample_cuts(tree, 0.3, 25))

    with PeakBytes() as tracker:
        work()
    return seconds(work, 30), tracker.peak


def scaling() -> Iterator[Row]:
    (small_time, small_bytes), (large_time, large_bytes) = _tree_cost(10_000), _tree_cost(100_000)
    yield Row(
        "Sampler, losses and metrics, 100,000 nodes, batch 32",
        f"{large_time:.3g} s, {large_bytes / 1e6:.0f} MB",
        f"{small_time:.3g} s, {small_bytes / 1e6:.0f} MB on 10,000",
        f"{large_time / small_time:.1f}×, {large_bytes / small_bytes:.1f}×",
    )

"""`python -m benchmarks.presets CHECK [PRESET [KEY VALUE ...]]`: the figures of docs/presets.md. Reads DATA."""

import gzip
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from statistics import harmonic_mean
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

import protect
from benchmarks.measure import DATA
from protect.configs.merge import read_settings
from protect.datasets.base import DatasetBase, Datum
from protect.datasets.build import build_dataset
from protect.datasets.own import place_in_tree, read_labelled, tree_of_labels
from protect.datasets.splits import by_class, few_shot
from protect.hierarchy.metrics import percent
from protect.results import Summary, scores_of, summary_table
from protect.trainers import kernel
from protect.trainers.config import build_config
from protect.trainers.evaluation import Evaluation
from protect.trainers.registry import TRAINER_REGISTRY

SEEDS = [int(seed) for seed in os.environ.get("SEEDS", "1 2 3").split()]
FASHION_FILES = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist (Xiao et al., 2017)
FASHION_TREE = (  # model-labelled, in the order of the dataset's labels
    "clothing/top/t-shirt,clothing/trousers,clothing/top/pullover,clothing/dress,clothing/top/coat,"
    "footwear/sandal,clothing/top/shirt,footwear/sneaker,bag,footwear/ankle boot"
)
Record = Callable[[str, dict[str, float]], None]


def train_and_test(recipe: dict[str, Any], seed: int, data: DatasetBase, train: Sequence[Datum]) -> Evaluation:
    with TemporaryDirectory() as folder:
        cfg = build_config(recipe | {"SEED": seed, "OUTPUT_DIR": folder, "TEST.NO_TEST": True})
        trainer = TRAINER_REGISTRY.get(cfg.TRAINER.NAME)(cfg, DatasetBase(train, tree=data.tree, cuts=data.cuts))
        trainer.train()
    return trainer.evaluate(data.test)


def cifar(recipe: dict[str, Any]) -> DatasetBase:
    return build_dataset(build_config(recipe | {"DATASET.NAME": "Cifar100", "DATASET.ROOT": DATA, "SEED": 1}))


def rivals(recipe: dict[str, Any]) -> dict[str, dict[str, Any]]:
    paper = read_settings("configs/trainers/CoOp_ProTeCt/vit_b16.yaml") | {"TRAIN.TENSORBOARD": False}
    backbone = {key: value for key, value in recipe.items() if key.startswith("MODEL.")}
    names = ("ZeroshotCLIP", "CoOp_ProTeCt")
    return {name: paper | backbone | {"TRAINER.NAME": name} for name in names} | {recipe["TRAINER.NAME"]: recipe}


def compare(recipe: dict[str, Any], record: Record, data: DatasetBase) -> None:
    for name, rival in rivals(recipe).items():
        for shots in (0,) if name == "ZeroshotCLIP" else (1, 4):
            for seed in SEEDS if shots else SEEDS[:1]:
                train = few_shot(data.train_x, [], shots, seed)[0] if shots else []
                record(f"{name}, {shots} shots", scores_of(train_and_test(rival, seed, data, train).metrics()))


def fashion(recipe: dict[str, Any], record: Record) -> None:
    """The first 64 training and 100 test images of each class."""
    with TemporaryDirectory() as folder:
        for split, count in (("train", 64), ("t10k", 100)):
            pixels, labels = (
                np.frombuffer(gzip.decompress((FASHION_FILES / f"{split}-{part}-ubyte.gz").read_bytes()), np.uint8)
                for part in ("images-idx3", "labels-idx1")
            )
            for label, path in enumerate(FASHION_TREE.split(",")):
                Path(folder, split, path).mkdir(parents=True)
                for index in np.flatnonzero(labels[8:] == label)[:count]:
                    image = pixels[16:].reshape(-1, 28, 28)[index]
                    Image.fromarray(image).save(Path(folder, split, path, f"{index}.png"))
        train, test = (read_labelled(Path(folder, split)) for split in ("train", "t10k"))
        tree = tree_of_labels(train)
        compare(recipe, record, DatasetBase(place_in_tree(train, tree), test=place_in_tree(test, tree), tree=tree))


def unseen(recipe: dict[str, Any], record: Record) -> None:
    """Train on the first 50 leaves, and test with all 100 names competing."""
    data = cifar(recipe)
    for name, rival in rivals(recipe).items():
        for seed in {"ZeroshotCLIP": SEEDS[:1], "CoOp_ProTeCt": []}.get(name, SEEDS):
            train = [item for item in few_shot(data.train_x, [], 16, seed)[0] if item.label < 50]
            outcomes = train_and_test(rival, seed, data, train).tuned
            is_seen = torch.tensor([item.label < 50 for item in data.test])
            halves = [percent((outcomes.predicted == outcomes.target)[half]) for half in (is_seen, ~is_seen)]
            record(name, {"seen": halves[0], "unseen": halves[1], "harmonic mean": harmonic_mean(halves)})


def ablation(recipe: dict[str, Any], record: Record) -> None:
    """On the training images outside the shots."""
    data = cifar(recipe)

    def patched(name: str, value: object) -> Callable[[], AbstractContextManager[Any]]:
        return lambda: mock.patch.object(kernel, name, value)

    def shots_alone(neighbours: torch.Tensor) -> torch.Tensor:
        return torch.eye(len(neighbours))[torch.randint(len(neighbours), (kernel.ROWS,))]

    variants: dict[str, Callable[[], AbstractContextManager[Any]]] = {
        "everything": nullcontext,
        "without the blocks' features": patched("BLOCKS_SHARE", 1e-9),
        "without whitening": patched("WHITENING_RIDGE", 1e9),
        "without the text features": lambda: mock.patch.multiple(kernel, PRIOR_WEIGHT=0, text_weight=lambda _: 1e-4),
        "inner nodes distilled on the shots, without blends": patched("_blends", shots_alone),
    }
    for seed in SEEDS:
        train = few_shot(data.train_x, [], 16, seed)[0]
        data.test = [item for group in by_class(sorted(set(data.train_x) - set(train), key=str)) for item in group[:48]]
        for name, variant in variants.items():
            with variant():
                record(name, scores_of(train_and_test(recipe, seed, data, train).metrics()))


def hedging(recipe: dict[str, Any], record: Record) -> None:
    """`protect fit` as users call it. Each seed draws other shots, and so other calibration images."""
    tree = cifar(recipe).tree
    for seed in SEEDS:
        started = time.perf_counter()
        model = protect.fit(DATA / "cifar100/train", tree, shots=16, seed=seed, settings=recipe)
        elapsed = time.perf_counter() - started
        for row in model.evaluate(DATA / "cifar100/test")["promises"]:
            record(f"--accuracy {row.pop('promised') / 100}", row | {"seconds to fit": elapsed})


if __name__ == "__main__":
    checks = {check.__name__: check for check in (fashion, unseen, ablation, hedging)}
    check, preset, *words = [*sys.argv[1:], *["", "fast"][len(sys.argv) - 1 :]]
    if check not in checks:
        sys.exit(f"{__doc__}\nCHECK is one of: {' '.join(checks)}")
    summary: Summary = defaultdict(lambda: defaultdict(list))

    def add(name: str, scores: dict[str, float]) -> None:
        for column, score in scores.items():
            summary[name][column].append(score)

    settings = read_settings(f"configs/fit/{preset}.yaml") | dict(zip(words[::2], words[1::2], strict=True))
    with redirect_stdout(sys.stderr):
        checks[check](settings, add)
    print(summary_table(summary, check))

"""What a run says before it trains and after it tests."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from yacs.config import CfgNode

from protect.console import say
from protect.datasets.base import DatasetBase
from protect.encoders.backbone import Backbone
from protect.hierarchy.metrics import Outcomes, macro_f1
from protect.hierarchy.tree import Tree


def print_plan(cfg: CfgNode, backbone: Backbone, dataset: DatasetBase, models: nn.Module) -> None:
    shots, train = cfg.DATASET.NUM_SHOTS, dataset.train_x
    learned = sum(parameter.numel() for parameter in models.parameters() if parameter.requires_grad)
    precision = str(backbone.dtype).removeprefix("torch.")
    say(f"{cfg.TRAINER.NAME} on {backbone.name} ({precision}, {backbone.device}), seed {cfg.SEED}")
    sizes = {"training images": len(train), "classes": dataset.num_classes, "learnable parameters": learned}
    say(", ".join(f"{size:,} {name}" for name, size in sizes.items() if size))
    counts = Counter(item.label for item in train)
    if short := [f"{name} has {counts[label]}" for label, name in dataset.lab2cname.items() if counts[label] < shots]:
        say(f"{len(short)} classes train on fewer than the {shots} shots asked for: {', '.join(short[:10])}")


def print_result(outcomes: Outcomes, metrics: Mapping[str, Any]) -> None:
    """The first six lines are upstream's, which its `parse_test_res.py` reads."""
    accuracy = metrics["leaf_accuracy"]
    say("=> result")
    say(f"* total: {len(outcomes.target):,}")
    say(f"* correct: {int((outcomes.predicted == outcomes.target).sum()):,}")
    say(f"* accuracy: {accuracy:.1f}%")
    say(f"* error: {100 - accuracy:.1f}%")
    say(f"* macro_f1: {macro_f1(outcomes.target, outcomes.predicted):.1f}%")
    for scoring in ("by_name", "by_tree"):
        for name, value in metrics.get(scoring, {}).items():
            say(f"* {name}_{scoring}: {value:.2f}%")
    if zero_shot := metrics.get("zero_shot"):
        verdict = "The tuned model is BELOW zero-shot CLIP, which" if metrics["below_zero_shot"] else "Zero-shot CLIP"
        say(f"{verdict} has a leaf accuracy of {zero_shot['leaf_accuracy']:.1f}% on {zero_shot['images']:,} images")


def print_classes(outcomes: Outcomes, tree: Tree) -> None:
    say("=> per-class result")
    for label, leaf in enumerate(tree.leaf_nodes):
        if len(answers := outcomes.predicted[outcomes.target == leaf]):
            correct = int((answers == leaf).sum())
            counts = f"total: {len(answers):,}\tcorrect: {correct:,}\tacc: {100 * correct / len(answers):.1f}%"
            say(f"* class: {label} ({tree.texts[leaf]})\t{counts}")


def confusion_matrix(outcomes: Outcomes, tree: Tree) -> torch.Tensor:
    """[true label, predicted label], each row summing to 1."""
    classes = len(tree.leaf_nodes)
    actual, claimed = (tree.labels_of(nodes).cpu() for nodes in (outcomes.target, outcomes.predicted))
    pairs = actual * classes + claimed
    counts = pairs.bincount(minlength=classes**2).view(classes, classes)
    return counts / counts.sum(1, keepdim=True).clamp(min=1)

"""Run any native method on the one loop, under cross-entropy or as its ProTeCt twin."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from yacs.config import CfgNode

from protect import distributed
from protect.classifier.saved_model import SavedModel, assign_tensors
from protect.configs.merge import flatten
from protect.console import say
from protect.datasets.base import DatasetBase, Datum
from protect.encoders.pipeline import naming_all_unreadable
from protect.hierarchy.cuts import evaluation_cuts
from protect.hierarchy.metrics import Evaluation
from protect.trainers.base import TrainerX
from protect.trainers.compiling import compiled_blocks
from protect.trainers.data import Batch
from protect.trainers.evaluation import Evaluator
from protect.trainers.inference import frozen_pipeline, stream_inputs
from protect.trainers.loading import TWIN_SUFFIX
from protect.trainers.method import Method, Shots
from protect.trainers.objectives import CrossEntropy, ProTeCt
from protect.trainers.optim import build_lr_scheduler, build_optimizer
from protect.trainers.prompts import zero_shot_baseline
from protect.trainers.registry import TRAINER_REGISTRY
from protect.trainers.replay import ReplayedStep
from protect.trainers.step import TrainingStep
from protect.trainers.upstream import read_checkpoint

MethodClass = TypeVar("MethodClass", bound=type[Method])
MODEL_NAME = "method"  # what the saved tensors' names begin with
STEP_INPUTS = ("index", "img", "features")


def assign_upstream(method: Method, tensors: dict[str, Tensor], source: object) -> None:
    renamed = ((method.name_for_upstream(key), tensor) for key, tensor in tensors.items())
    assign_tensors(method, {key: tensor for key, tensor in renamed if key}, source)


class MethodTrainer(TrainerX):
    method_class: ClassVar[type[Method]]
    shares_steps = True
    model: Method
    _replayed: ReplayedStep | None = None

    def __init__(self, cfg: CfgNode, dataset: DatasetBase | None = None) -> None:
        super().__init__(cfg, dataset)
        published = self.dataset.cuts
        self.cuts = evaluation_cuts(self.tree, cfg.DATASET.NUM_CUTS) if published is None else published.to(self.device)

    def build_objective(self) -> CrossEntropy:
        return CrossEntropy(self.tree)

    def build_model(self) -> None:
        self.model = self.method_class.from_settings(dict(flatten(self.cfg)), self.backbone, self.dataset.classnames)
        self.training_step = TrainingStep(self.model, self.build_objective())
        optimizer = build_optimizer(self.model, self.cfg.OPTIM) if self.training_step.parameters else None
        updates = len(self.train_loader_x) if self.cfg.OPTIM.SCHEDULE_EVERY_BATCH else 1
        scheduler = build_lr_scheduler(optimizer, self.cfg.OPTIM, updates) if optimizer else None
        self.register_model(MODEL_NAME, self.model, optimizer, scheduler)

        loader, train = self.train_loader_x, self.dataset.train_x
        loader.with_pixels = self.model.prompts_images or loader.augmentation is not None
        if loader.augmentation and not self.model.prompts_images:
            loader.frozen = frozen_pipeline(self.model, views=(loader.augmentation, loader.seed))
        labels = torch.tensor([item.label for item in train], device=self.device)
        self.shots = Shots(self.tree, labels, self._targets(train), lambda: self._frozen_shots, self._test_views)

    def _test_views(self) -> Iterator[Tensor]:
        paths, loader = [item.impath for item in self.dataset.train_x], self.test_loader
        return stream_inputs(self.model, paths, loader.batch_size, loader.workers)

    def _targets(self, items: Sequence[Datum]) -> Tensor:
        return torch.tensor([self.dataset.node_of(item) for item in items], device=self.device)

    @cached_property
    def _frozen_shots(self) -> Tensor:
        """One view of every training image: from the cache where there is no augmentation."""
        loader, count = self.train_loader_x, len(self.dataset.train_x)
        if loader.augmentation:
            in_order = replace(loader, shuffle=False, drop_last=False)
            return torch.cat([self._frozen_batch(batch) for batch in in_order])
        paths = [item.impath for item in loader.items[distributed.share(count)]]
        own = stream_inputs(self.model, paths, self.cfg.DATALOADER.TEST.BATCH_SIZE, loader.workers, frozen=True)
        return distributed.join(torch.cat(list(own)), count)

    def _frozen_share(self, batch: Batch) -> Tensor:
        if "features" in batch:
            return batch["features"]
        if self.train_loader_x.augmentation:
            with torch.no_grad():
                return self.model.frozen_features(batch["img"])
        indices = batch["index"].to(self.device, non_blocking=True)
        return self._frozen_shots[indices[distributed.share(len(indices))]]

    def _frozen_batch(self, batch: Batch) -> Tensor:
        return distributed.join(self._frozen_share(batch), len(batch["index"]))

    def before_train(self) -> None:
        super().before_train()
        if description := self.model.describe():
            say(description)
        with torch.no_grad():
            # Every name, now: one that is too long must not end the run after hours.
            self.model.encode_names(self.tree.texts[1:] if self.model.scores_any_name else self.training_step.names)
            with naming_all_unreadable([item.impath for item in self.dataset.train_x]):
                if self.dataset.train_x and not (self.train_loader_x.with_pixels or self.model.is_zero_shot):
                    self.shots.frozen_features()
                self.model.before_training(self.shots)

    @property
    def has_fixed_step(self) -> bool:
        """Never inherited: a subclass may change the step as training goes on, which a recording would ignore."""
        return vars(type(self)).get("_has_fixed_step", False) and self.training_step.scores_every_name

    def _run_epochs(self) -> None:
        is_on_one_gpu = self.device.type == "cuda" and distributed.world_size() == 1
        if self.total_steps and is_on_one_gpu and self.cfg.TRAIN.CUDA_GRAPH and self.has_fixed_step:
            is_long = 0 <= self.cfg.TRAIN.COMPILE_FROM_STEPS <= self.total_steps
            step = compiled_blocks(self.backbone)(self._differentiate) if is_long else self._differentiate
            self._replayed = ReplayedStep(step, self.training_step.parameters)
        try:
            super()._run_epochs()
        finally:
            self._replayed = None

    def forward_backward(self, batch: Batch) -> dict[str, Any]:
        tensors = {key: batch[key].to(self.device, non_blocking=True) for key in STEP_INPUTS if key in batch}
        measured = (self._replayed or self._differentiate)(tensors)
        self.state.optimizers[MODEL_NAME].step()
        if self.cfg.OPTIM.SCHEDULE_EVERY_BATCH or self.batch_idx + 1 == self.num_batches:
            self.update_lr()
        return measured

    def _differentiate(self, batch: Batch) -> dict[str, Tensor]:
        indices = batch["index"]
        inputs = batch["img"] if self.model.prompts_images else self._frozen_share(batch)

        def frozen_features() -> Tensor:
            return self._frozen_batch(batch) if self.model.prompts_images else distributed.join(inputs, len(indices))

        return self.training_step(inputs, self.shots.labels[indices], self.shots.targets[indices], frozen_features)

    def after_epoch(self) -> None:
        with torch.no_grad():
            self.model.after_epoch(self.epoch + 1)
        super().after_epoch()

    def finalize_model(self) -> None:
        self.model.eval()
        with torch.no_grad():
            self.model.after_training(self.shots)

    def load_saved(self, saved: SavedModel, source: str) -> None:
        if not self.model.scores_any_name and saved.tree.leaf_texts != self.dataset.classnames:
            raise ValueError(f"{source} has a context for each of its own classes, so it cannot score other names.")
        saved.check_backbone(self.backbone)
        super().load_saved(self.model.adopt(saved), source)

    def load_upstream(self, path: Path) -> None:
        assign_upstream(self.model, read_checkpoint(path), path)

    def evaluate(self, items: Sequence[Datum]) -> Evaluation:
        if not self.tree.is_flat:
            say(f"MTA is measured on {len(self.cuts)} {'seeded' if self.dataset.cuts is None else 'published'} cuts")
        evaluator = Evaluator(self.tree, self.cuts, self.test_loader.batch_size, self.test_loader.workers)
        zero_shot = zero_shot_baseline(self.model, self.cfg.DATASET.NAME)
        return evaluator.evaluate(self.model, [item.impath for item in items], self._targets(items), zero_shot)


class ProTeCtTrainer(MethodTrainer):
    def build_dataset(self) -> DatasetBase:
        dataset = super().build_dataset()
        if dataset.tree.is_flat and not self.cfg.EVAL.ONLY:
            raise ValueError(
                f"ProTeCt needs a tree, and {self.cfg.DATASET.NAME} has none. Set DATASET.TREE to a file or to wordnet."
            )
        return dataset

    def build_objective(self) -> CrossEntropy:
        node = self.cfg.TRAINER.PROTECT
        return ProTeCt(self.tree, node.BETA, node.LAMBDA, node.CUT_PER_IMAGE, node.PATH_WEIGHT, node.LEAF_WEIGHT)


def native_trainer(name: str) -> type[MethodTrainer]:
    trainer = TRAINER_REGISTRY.get(name)
    if not issubclass(trainer, MethodTrainer):
        raise ValueError(f"{name} is a Dassl-style trainer, which only `protect train` can run.")
    return trainer


def _register(name: str, base: type[MethodTrainer], method: type[Method], defaults: dict[str, Any]) -> None:
    attributes = {"method_class": method, "config_defaults": defaults, "__module__": method.__module__}
    is_fixed = vars(method).get("has_fixed_step", method.__module__.startswith("protect."))
    TRAINER_REGISTRY.register()(type(name, (base,), attributes | {"_has_fixed_step": is_fixed}))


def register_method(method: MethodClass) -> MethodClass:
    """Register a trainer of the method's name, which trains it under cross-entropy."""
    _register(method.__name__, MethodTrainer, method, method.config_defaults())
    return method


def register_twin(method: MethodClass) -> MethodClass:
    """Register `<name>_ProTeCt`, in which DTL + λ·NCL takes the cross-entropy's place."""
    _register(method.__name__ + TWIN_SUFFIX, ProTeCtTrainer, method, method.config_defaults() | ProTeCt.config_defaults)
    return method

"""The one training loop, with the hooks and attributes of Dassl's `TrainerX`."""

import math
import random
import time
import zlib
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from yacs.config import CfgNode

from protect import distributed
from protect.classifier.saved_model import SavedModel, assign_tensors
from protect.configs.merge import flatten
from protect.console import say
from protect.datasets.base import DatasetBase, Datum
from protect.datasets.build import build_dataset
from protect.encoders.crowding import sharing_cores
from protect.encoders.pipeline import check_readable
from protect.hierarchy.metrics import Evaluation, Outcomes, judge
from protect.hierarchy.tree import Tree
from protect.trainers.config import build_backbone
from protect.trainers.data import Batch, Loader, augmentation_from
from protect.trainers.loading import epoch_folder, find_model
from protect.trainers.progress import Progress
from protect.trainers.records import CONFUSION_FILE, CURVES_FOLDER
from protect.trainers.run import RunFolder
from protect.trainers.run_inputs import RunInputs, read_inputs
from protect.trainers.state import TrainingState, deferred_interrupt
from protect.trainers.summaries import confusion_matrix, print_classes, print_plan, print_result
from protect.trainers.upstream import read_checkpoint


def seed_everything(*parts: object) -> None:
    seed = zlib.crc32(repr(parts).encode())
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002  the global generator is the one that users' trainers draw from
    torch.manual_seed(seed)


class TrainerX:
    """Override `build_model` and `forward_backward`. The frozen CLIP is `self.backbone`."""

    config_defaults: ClassVar[dict[str, Any]] = {}  # config keys of its own, with their defaults
    shares_steps: ClassVar[bool] = False  # whether it can run under torchrun
    model: Any

    def __init__(self, cfg: CfgNode, dataset: DatasetBase | None = None) -> None:
        if distributed.world_size() > 1 and not self.shares_steps:
            raise ValueError(f"{cfg.TRAINER.NAME} has its own forward_backward, so it cannot run under torchrun.")
        self.check_cfg(cfg)
        self.cfg, self.run, self.state = cfg, RunFolder(cfg), TrainingState()
        with distributed.writer_first():  # either may download
            self.dataset = dataset or self.build_dataset()
            self.backbone = build_backbone(cfg)
        self.dm = SimpleNamespace(dataset=self.dataset)
        self.num_classes, self.lab2cname = self.dataset.num_classes, self.dataset.lab2cname
        self.device = self.backbone.device
        self.tree = self.dataset.tree.to(self.device)
        self.epoch = self.batch_idx = 0
        self.metrics: dict[str, Any] = {}
        self._models = self.state.models

        self.build_data_loader()
        seed_everything(cfg.SEED)
        self.build_model()
        if cfg.MODEL.INIT_WEIGHTS and not cfg.EVAL.ONLY:
            self.load_model(cfg.MODEL.INIT_WEIGHTS)
        self.num_batches = len(self.train_loader_x)
        self.total_steps = cfg.OPTIM.MAX_EPOCH * self.num_batches if self.state.optimizers else 0
        if cfg.OPTIM.MAX_STEPS >= 0:
            self.total_steps = min(self.total_steps, cfg.OPTIM.MAX_STEPS)
        self.max_epoch = math.ceil(self.total_steps / max(self.num_batches, 1))

    # What a trainer overrides.

    def check_cfg(self, cfg: CfgNode) -> None:
        pass

    def build_dataset(self) -> DatasetBase:
        # Dassl seeds `random` with the seed itself, and datasets written for it draw their shots from there.
        seed_everything(self.cfg.SEED)
        random.seed(self.cfg.SEED)
        return build_dataset(self.cfg)

    def build_data_loader(self) -> None:
        loader, dataset = self.cfg.DATALOADER, self.dataset
        self.train_loader_x = Loader(
            dataset.train_x,
            self.backbone,
            loader.TRAIN_X.BATCH_SIZE,
            loader.NUM_WORKERS,
            self.cfg.SEED,
            shuffle=True,
            drop_last=loader.TRAIN_X.DROP_LAST,
            augmentation=augmentation_from(self.cfg),
            views_per_image=loader.TRAIN_X.NUM_VIEWS,
        )
        self.val_loader, self.test_loader = (
            Loader(items, self.backbone, loader.TEST.BATCH_SIZE, loader.NUM_WORKERS)
            for items in (dataset.val, dataset.test)
        )

    def build_model(self) -> None:
        """Set `self.model` and call `register_model`."""
        raise NotImplementedError

    def forward_backward(self, batch: Batch) -> dict[str, Any]:
        """Take one step, calling `update_lr` on an epoch's last batch. Returns scalars to log."""
        raise NotImplementedError

    def parse_batch_train(self, batch: Batch) -> tuple[Tensor, ...]:
        return tuple(batch[key].to(self.device) for key in ("img", "label", "domain"))

    def parse_batch_test(self, batch: Batch) -> tuple[Tensor, ...]:
        return tuple(batch[key].to(self.device) for key in ("img", "label"))

    def model_inference(self, images: Tensor) -> Tensor:
        return self.model(images)

    # What it calls.

    def register_model(
        self, name: str, model: nn.Module, optim: Optimizer | None = None, sched: LRScheduler | None = None
    ) -> None:
        self.state.models[name] = model
        if optim:
            self.state.optimizers[name] = optim
        if sched:
            self.state.schedulers[name] = sched

    def get_model_names(self) -> list[str]:
        return list(self.state.models)

    def set_model_mode(self, mode: str = "train") -> None:
        self.state.models.train(mode == "train")

    def model_backward_and_update(self, loss: Tensor) -> None:
        for optimizer in self.state.optimizers.values():
            optimizer.zero_grad()
        loss.backward()
        for optimizer in self.state.optimizers.values():
            optimizer.step()

    def update_lr(self) -> None:
        for scheduler in self.state.schedulers.values():
            scheduler.step()

    def get_current_lr(self) -> float:
        return next(iter(self.state.optimizers.values())).param_groups[0]["lr"]

    # The loop.

    def train(self) -> None:
        self.check_data()
        with self.run.claimed(self.read_inputs()) as checkpoint:
            with self.run.logging(), sharing_cores():
                self._train_from(checkpoint)
            self.run.finish(self.metrics)

    def read_inputs(self) -> RunInputs:
        return read_inputs(self.cfg, self.dataset, self.backbone.weights_id)

    def _train_from(self, checkpoint: dict[str, Any] | None) -> None:
        started = time.perf_counter()
        self.before_train()
        if checkpoint:
            self.state.load_state_dict(checkpoint)
            say(f"Resuming after step {self.state.step} of {self.total_steps}")
        board = self.run.path / CURVES_FOLDER if self.cfg.TRAIN.TENSORBOARD and distributed.is_writer() else None
        as_bar = self.cfg.TRAIN.PROGRESS_BAR and self.total_steps > 0
        self._progress = Progress(self.state.step, self.total_steps, board, as_bar)
        try:
            self._run_epochs()
        finally:
            self._progress.end_training()
        self.after_train()
        say(f"Elapsed: {timedelta(seconds=round(time.perf_counter() - started))}")

    def _run_epochs(self) -> None:
        self._last_saved = time.monotonic()
        with deferred_interrupt() as self._interrupt:
            while self.state.step < self.total_steps:
                self.epoch = self.state.step // self.num_batches
                self.before_epoch()
                self.run_epoch()
                self.after_epoch()
            self._save_checkpoint()

    def run_epoch(self) -> None:
        state, frequency = self.state, self.cfg.TRAIN.PRINT_FREQ
        self.set_model_mode("train")
        self._progress.start_epoch()
        self.train_loader_x.epoch, first = divmod(state.step, self.num_batches)
        for self.batch_idx, batch in enumerate(self.train_loader_x.from_batch(first), first):  # noqa: B020
            self._progress.data_arrived()
            if distributed.anyone(self._interrupt.is_set()):
                self._interrupt.set()
            if self._interrupt.is_set() or time.monotonic() - self._last_saved >= self.cfg.TRAIN.CHECKPOINT_SECONDS:
                self._save_checkpoint()
            # Seeded by the step, so that a resumed run and every process of a job draw the same cuts.
            seed_everything(self.cfg.SEED, state.step)
            self._progress.record(state.step, self.forward_backward(batch))
            state.step += 1
            if (self.batch_idx + 1) % frequency == 0 or self.num_batches < frequency or state.step == self.total_steps:
                position = f"epoch [{self.epoch + 1}/{self.max_epoch}] batch [{self.batch_idx + 1}/{self.num_batches}]"
                self._progress.print_line(position, state.step, self.get_current_lr())
            if state.step == self.total_steps:
                break

    def _save_checkpoint(self) -> None:
        self._progress.read()
        self.run.save_checkpoint(self.state.state_dict())
        self._last_saved = time.monotonic()
        if self._interrupt.is_set():
            say(f"Stopped after step {self.state.step}. The same command resumes the run.")
            raise KeyboardInterrupt

    def check_data(self) -> None:
        cfg, dataset = self.cfg, self.dataset
        if self.state.optimizers and not dataset.train_x:
            raise ValueError(f"{cfg.DATASET.NAME} has no training images. Use it with --eval-only.")
        if cfg.TEST.FINAL_MODEL == "best_val" and not dataset.val:
            raise ValueError(f"{cfg.DATASET.NAME} has no validation images, and best_val never chooses on test ones.")
        if self.total_steps:
            later = [] if cfg.TEST.NO_TEST else self._split(cfg.TEST.SPLIT)
            decoded_while_training = dataset.train_x if self.train_loader_x.with_pixels else []
            check_readable([item.impath for item in (*decoded_while_training, *later)])

    def before_train(self) -> None:
        print_plan(self.cfg, self.backbone, self.dataset, self.state.models)

    def before_epoch(self) -> None:
        pass

    def after_epoch(self) -> None:
        epoch, every = self.epoch + 1, self.cfg.TRAIN.CHECKPOINT_FREQ
        if every > 0 and epoch % every == 0:
            self.save_model(epoch_folder(self.run.path, epoch), epoch)
        if self.cfg.TEST.FINAL_MODEL == "best_val":
            accuracy = self.test("val")
            if not self.state.best or accuracy > self.state.best["accuracy"]:
                self.state.best = {"accuracy": accuracy, "epoch": epoch, "tensors": self.state.tensors()}

    def after_train(self) -> None:
        best = self.state.best
        if best:
            assign_tensors(self.state.models, best["tensors"], "The best model")
        seed_everything(self.cfg.SEED, self.total_steps)
        self.finalize_model()
        self.save_model(self.run.path, best["epoch"] if best else self.max_epoch)
        say("Finish training")
        say("Finished training")  # older Dassl's wording, which most copies of parse_test_res.py wait for
        self.metrics = {}
        if not self.cfg.TEST.NO_TEST:
            say("Deploy the model with the best val performance" if best else "Deploy the last-epoch model")
            self.test()
            scores = {key: value for key, value in flatten(self.metrics) if isinstance(value, float)}
            self._progress.plot("test", scores, self.state.step)

    def finalize_model(self) -> None:
        """The last change to the weights before they are saved."""

    # Models and tests.

    @classmethod
    def model_settings(cls, cfg: CfgNode) -> dict[str, Any]:
        return {key: value for key, value in flatten(cfg) if key == "TRAINER.NAME" or key in cls.config_defaults}

    def saved_model(self, epoch: int) -> SavedModel:
        return SavedModel.of(self.model_settings(self.cfg), self.backbone, self.tree, self.state.tensors(), epoch)

    def save_model(self, folder: Path, epoch: int) -> None:
        model = self.saved_model(epoch)
        if distributed.is_writer():
            model.save(folder)

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        found = find_model(Path(directory), epoch)
        if isinstance(found, SavedModel):
            self.load_saved(found, directory)
        else:
            self.load_upstream(found)

    def load_saved(self, saved: SavedModel, source: str) -> None:
        saved.check_backbone(self.backbone)
        assign_tensors(self.state.models, saved.tensors, source)

    def load_upstream(self, path: Path) -> None:
        assign_tensors(next(iter(self.state.models.values())), read_checkpoint(path), path)

    def evaluate_only(self) -> None:
        if self.cfg.EVAL.MODEL_DIR:
            self.load_model(self.cfg.EVAL.MODEL_DIR, None if self.cfg.EVAL.LOAD_EPOCH < 0 else self.cfg.EVAL.LOAD_EPOCH)
        with self.run.claimed(self.read_inputs()):
            with self.run.logging():
                if self.state.optimizers and not self.cfg.EVAL.MODEL_DIR:
                    say("No --model-dir was given, so this is an UNTRAINED model")
                self.test()
            self.run.finish(self.metrics)

    def test(self, split: str | None = None) -> float:
        split = split or self.cfg.TEST.SPLIT
        say(f"Evaluate on the *{split}* set")
        self.set_model_mode("eval")
        evaluation = self.evaluate(self._split(split))
        self.metrics = evaluation.metrics()
        print_result(evaluation.tuned, self.metrics)
        if self.cfg.TEST.PER_CLASS_RESULT:
            print_classes(evaluation.tuned, evaluation.tree)
        if self.cfg.TEST.COMPUTE_CMAT:
            self.run.write_tensors(CONFUSION_FILE, confusion_matrix(evaluation.tuned, evaluation.tree))
        return self.metrics["leaf_accuracy"]

    def _split(self, name: str) -> list[Datum]:
        if not (items := getattr(self.dataset, name)):
            raise ValueError(f"{self.cfg.DATASET.NAME} has no {name} images.")
        return items

    @torch.no_grad()
    def evaluate(self, items: Sequence[Datum]) -> Evaluation:
        """`model_inference` scores the leaves alone, so they are judged as a flat tree."""
        flat, parts = Tree.flat(self.dataset.classnames).to(self.device), []
        for batch in self.val_loader if items is self.dataset.val else self.test_loader:
            images, labels = self.parse_batch_test(batch)
            logits = nn.functional.pad(self.model_inference(images), (1, 0))
            parts.append(judge(flat, logits, flat.leaves[labels], flat.is_leaf[None]))
        return Evaluation(flat, Outcomes.joined(parts))

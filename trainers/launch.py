"""One run, from its settings to its metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

from protect import distributed
from protect.configs.merge import coerce
from protect.console import say
from protect.trainers.config import build_config
from protect.trainers.plugins import load_plugins
from protect.trainers.registry import TRAINER_REGISTRY

PROTOTYPES_ONLY = "TRAINER.DAPT.PROTOTYPE_GEN"  # upstream then writes them to a file, and does not train


def launch(settings: Mapping[str, Any], plugins: Sequence[str] = (), build_only: bool = False) -> dict[str, Any]:
    """Train or evaluate, resuming an unfinished run and skipping a finished one. Returns its metrics."""
    load_plugins(plugins)
    settings = dict(settings)
    if coerce(PROTOTYPES_ONLY, settings.pop(PROTOTYPES_ONLY, False), False):
        say("DAPT computes its prototypes as each run starts, so there is nothing to generate beforehand.")
        return {}
    with distributed.process_group(coerce("USE_CUDA", settings.get("USE_CUDA", True), True)):
        cfg = build_config(settings)
        trainer = TRAINER_REGISTRY.get(cfg.TRAINER.NAME)(cfg)
        if trainer.run.is_finished:
            trainer.run.check_finished_on(trainer.read_inputs())
            say(f"{trainer.run.path} is already finished. Delete it to run it again.")
            return trainer.run.read_metrics()
        if cfg.EVAL.ONLY:
            trainer.evaluate_only()
        elif not build_only:
            trainer.train()
        return trainer.metrics

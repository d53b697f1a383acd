"""The config files of ProTeCt's release (Wu, Ho and Vasconcelos), as our settings. Their keys are in lower case."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from protect.console import say

TRAINERS = {"coop": "CoOp", "cocoop": "CoCoOp", "maple": "MaPLe"}
BENCHMARKS = {"cifar100": "Cifar100", "sun": "SUN", "imagenet": "ImageNet"}
RENAMED = {
    "seed": "SEED",
    "print_freq": "TRAIN.PRINT_FREQ",
    "model.name": "MODEL.BACKBONE.NAME",
    "model.prec": "MODEL.PRECISION",
    "treecut_generator.dropout_rate": "TRAINER.PROTECT.BETA",
    "loss.lambda": "TRAINER.PROTECT.LAMBDA",
    "data.batch_size": "DATALOADER.TRAIN_X.BATCH_SIZE",
    "data.eval_batch_size": "DATALOADER.TEST.BATCH_SIZE",
    "data.drop_last": "DATALOADER.TRAIN_X.DROP_LAST",
    "data.n_workers": "DATALOADER.NUM_WORKERS",
    "data.sampler.nshot": "DATASET.NUM_SHOTS",
    "data.sampler.seed": "DATASET.SAMPLER_SEED",
    "data.data_root": "DATASET.IMAGES",
    "data.train": "DATASET.TRAIN_LIST",
    "data.test": "DATASET.TEST_LIST",
    "data.hierarchy": "DATASET.HIERARCHY",
}
# The release has code for other values of these, which none of its configs uses.
SUPPORTED = {
    "model.arch": tuple(TRAINERS),
    "treecut_generator.arch": ("treecut_generator",),
    "init_label_set": ("leaf",),
    "loss.name": ("ce",),
    "data.loader": ("HierDataLoader",),
    "data.transform": ("clip",),
    "data.sampler.name": ("nshot", "random"),
    "eval_freq": (-1,),  # any other chooses the model on the test set
}
NAMING_KEYS = ("data.name", "model.arch", "exp")
# The release never reads the first, and the second is read by `_schedule`.
NOT_RENAMED = {"data.test_batch_size", "optim.use_scheduler", *SUPPORTED, *NAMING_KEYS}
# What the release does where its files say nothing.
UNSTATED = {
    "SEED": 1,
    "DATASET.LEAF_TEXTS": "tree",
    "DATALOADER.TRAIN_X.DROP_LAST": False,
    "OPTIM.MOMENTUM": 0.0,
    "OPTIM.WEIGHT_DECAY": 0.0,
    "OPTIM.SCHEDULE_EVERY_BATCH": True,
    "TRAINER.PROTECT.LAMBDA": 0.0,
}


def is_release_config(settings: Mapping[str, Any]) -> bool:
    return "model.arch" in settings


def from_release(settings: Mapping[str, Any], trial: str) -> dict[str, Any]:
    """Keys in upper case are ours already, and pass through."""
    for key, values in SUPPORTED.items():
        if settings.get(key, values[0]) not in values:
            raise ValueError(f"{key} must be {' or '.join(map(str, values))}, not {settings[key]!r}.")
    if missing := [key for key in NAMING_KEYS if key not in settings]:
        raise ValueError(f"A config in the format of ProTeCt's release needs the key {missing[0]}.")
    name, arch, experiment = (str(settings[key]) for key in NAMING_KEYS)
    samples_cuts = any(key.startswith("treecut_generator.") for key in settings)
    implied = {
        "TRAINER.NAME": TRAINERS[arch] + ("_ProTeCt" if samples_cuts else ""),
        "OUTPUT_DIR": str(Path("runs", name, arch, experiment, f"trial_{trial}")),
    }
    given = {_our_key(key, arch): value for key, value in settings.items() if key not in NOT_RENAMED}
    if settings.get("data.sampler.name") != "nshot":
        given.pop("DATASET.NUM_SHOTS", None)
    return UNSTATED | implied | _dataset(name, given) | given | _schedule(settings)


def _dataset(name: str, given: Mapping[str, Any]) -> dict[str, str]:
    """Someone who has not laid out the release's folders gets the same benchmark from --root."""
    layout = {
        "DATASET.IMAGES": f"prepro/raw/{name}",
        "DATASET.TRAIN_LIST": f"prepro/data/{name}/gt_train.txt",
        "DATASET.TEST_LIST": f"prepro/data/{name}/gt_test.txt",
        "DATASET.HIERARCHY": f"prepro/data/{name}/tree.npy",
    }
    is_benchmark = name in BENCHMARKS and all(given.get(key, path) == path for key, path in layout.items())
    if is_benchmark and not Path(layout["DATASET.IMAGES"]).exists():
        say(f"There is no {layout['DATASET.IMAGES']}, so {name} is read from --root, and the seed picks its shots")
        return {"DATASET.NAME": BENCHMARKS[name]}
    return {"DATASET.NAME": "ProTeCtLists"} | layout


def _our_key(key: str, arch: str) -> str:
    section, _, name = key.partition(".")
    if key in RENAMED:
        return RENAMED[key]
    if section == "model":
        return f"TRAINER.{arch}.{name}".upper()
    return key.upper() if section == "optim" else key


def _schedule(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without `use_scheduler`, the release keeps the rate of its first step to the end."""
    if "optim.lr" not in settings or settings.get("optim.use_scheduler"):
        return {}
    rate = settings["optim.lr"]
    if settings.get("optim.warmup_epoch", 0) > 0:
        is_constant = settings.get("optim.warmup_type") == "constant"
        rate = settings.get("optim.warmup_cons_lr" if is_constant else "optim.warmup_min_lr", 1e-5)
    return {"OPTIM.LR": rate, "OPTIM.WARMUP_EPOCH": -1, "OPTIM.LR_SCHEDULER": "single_step", "OPTIM.GAMMA": 1.0}

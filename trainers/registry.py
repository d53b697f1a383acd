"""Trainers by name."""

from protect.datasets.registry import Registry

BUILT_IN = (
    "zeroshot",
    "coop",
    "cocoop",
    "maple",
    "ivlp",
    "kgcoop",
    "prograd",
    "tcp",
    "promptsrc",
    "dapt",
    "kernel_head",
    "lora_head",
)

TRAINER_REGISTRY = Registry("trainer", *(f"protect.trainers.methods.{name}" for name in BUILT_IN))

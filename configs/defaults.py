"""Every setting that is not one method's own. A method declares its keys in its own file."""

from collections.abc import Callable
from numbers import Real
from typing import Any

DEFAULTS: dict[str, Any] = {
    "OUTPUT_DIR": "./output",
    "RESUME": "",  # a run folder to resume from, where that is not OUTPUT_DIR
    "SEED": -1,  # below 0, one is drawn and recorded
    "USE_CUDA": True,
    "TRAINER.NAME": "",
    #
    "DATASET.ROOT": "data",
    "DATASET.NAME": "",
    "DATASET.NUM_SHOTS": -1,  # images a class; below 1, all
    "DATASET.SUBSAMPLE_CLASSES": "all",  # all, base or new
    "DATASET.TREE": "",  # empty for the dataset's own; none, wordnet or a tree file
    "DATASET.LEAF_TEXTS": "dataset",  # whose class names go into the prompts: dataset or tree
    "DATASET.NUM_CUTS": 25,  # cuts that MTA is measured on; the published ones where there are that many
    "DATASET.TEST_PER_CLASS": -1,  # test on each class's first images alone; below 1, on all
    #
    "DATALOADER.NUM_WORKERS": 4,  # threads or processes that decode images; results do not depend on it
    "DATALOADER.TRAIN_X.BATCH_SIZE": 32,
    "DATALOADER.TRAIN_X.DROP_LAST": True,  # unless the whole set is smaller than a batch
    "DATALOADER.TRAIN_X.NUM_VIEWS": 0,  # augmented views of an image, taken in turn; 0 draws a new one every epoch
    "DATALOADER.TEST.BATCH_SIZE": 32,
    #
    "INPUT.TRANSFORMS": (),  # random_resized_crop, random_flip; with neither, features are cached
    "INPUT.RRCROP_SCALE": (0.08, 1.0),
    "INPUT.SIZE": (),  # these four are the backbone's own where empty
    "INPUT.INTERPOLATION": "",
    "INPUT.PIXEL_MEAN": (),
    "INPUT.PIXEL_STD": (),
    #
    "MODEL.BACKBONE.NAME": "ViT-B/16",  # upstream's name, open_clip's NAME[:TAG], hf-hub:REPOSITORY or a folder
    "MODEL.PRECISION": "auto",  # of the frozen towers: auto (bf16 where the hardware has it), bf16, fp32 or int8
    "MODEL.INIT_WEIGHTS": "",  # a saved model or upstream checkpoint to start from
    #
    "OPTIM.NAME": "adam",  # sgd, adam or adamw
    "OPTIM.LR": 0.0003,
    "OPTIM.MAX_EPOCH": 10,
    "OPTIM.MAX_STEPS": -1,  # stop after this many batches, even within an epoch; below 0, never
    "OPTIM.WEIGHT_DECAY": 5e-4,
    "OPTIM.MOMENTUM": 0.9,
    "OPTIM.SGD_DAMPNING": 0.0,  # spelt as in Dassl
    "OPTIM.SGD_NESTEROV": False,
    "OPTIM.ADAM_BETA1": 0.9,
    "OPTIM.ADAM_BETA2": 0.999,
    "OPTIM.ADAM_EPS": 1e-8,
    "OPTIM.ADAM_FP16_MOMENT": False,  # adam rounds its second moment as it would on fp16 parameters
    "OPTIM.LR_SCHEDULER": "single_step",  # cosine, single_step, multi_step or one_cycle
    "OPTIM.SCHEDULE_EVERY_BATCH": False,  # count batches as epochs, so that the cosine swings as in ProTeCt's release
    "OPTIM.STEPSIZE": (-1,),  # epochs between (single_step) or at (multi_step) the decays
    "OPTIM.GAMMA": 0.1,
    "OPTIM.WARMUP_EPOCH": -1,
    "OPTIM.WARMUP_TYPE": "linear",  # or constant
    "OPTIM.WARMUP_CONS_LR": 1e-5,
    "OPTIM.WARMUP_MIN_LR": 1e-5,
    "OPTIM.WARMUP_RECOUNT": True,  # start the schedule from its beginning after the warm-up
    #
    "TRAIN.PRINT_FREQ": 10,  # batches between log lines
    "TRAIN.CHECKPOINT_FREQ": 0,  # also keep the model of every nth epoch
    "TRAIN.CHECKPOINT_SECONDS": 30.0,  # the most work that a killed run loses
    "TRAIN.CUDA_GRAPH": True,  # on one GPU, record the step once and replay it; see docs/gpu.md
    "TRAIN.COMPILE_FROM_STEPS": -1,  # a replayed run of so many steps is compiled first; below 0, none is
    "TRAIN.TENSORBOARD": True,
    "TRAIN.PROGRESS_BAR": False,  # a bar on standard error in place of the log lines
    #
    "TEST.SPLIT": "test",  # or val
    "TEST.FINAL_MODEL": "last_step",  # or best_val, which needs validation images
    "TEST.NO_TEST": False,
    "TEST.PER_CLASS_RESULT": False,
    "TEST.COMPUTE_CMAT": False,
    #
    "EVAL.ONLY": False,  # --eval-only
    "EVAL.MODEL_DIR": "",  # --model-dir
    "EVAL.LOAD_EPOCH": -1,  # --load-epoch
    "EVAL.MODEL_SHA256": "",  # recorded, so that a finished evaluation never stands for another model
}

CHOICES = {
    "DATASET.SUBSAMPLE_CLASSES": ("all", "base", "new"),
    "DATASET.LEAF_TEXTS": ("dataset", "tree"),
    "INPUT.INTERPOLATION": ("", "bicubic", "bilinear"),
    "OPTIM.NAME": ("sgd", "adam", "adamw"),
    "OPTIM.LR_SCHEDULER": ("cosine", "single_step", "multi_step", "one_cycle"),
    "OPTIM.WARMUP_TYPE": ("linear", "constant"),
    "TEST.SPLIT": ("test", "val"),
    "TEST.FINAL_MODEL": ("last_step", "best_val"),
}


def _is_range(values: tuple[Any, ...]) -> bool:
    return len(values) == 2 and all(isinstance(x, Real) for x in values) and 0 < values[0] <= values[1]


# What a value must be beyond its type, in words and as a test.
_AT_LEAST_0, _AT_LEAST_1 = ("at least 0", lambda x: x >= 0), ("at least 1", lambda x: x >= 1)
REQUIREMENTS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "DATALOADER.NUM_WORKERS": _AT_LEAST_0,
    "DATALOADER.TRAIN_X.BATCH_SIZE": _AT_LEAST_1,
    "DATALOADER.TRAIN_X.NUM_VIEWS": _AT_LEAST_0,
    "DATALOADER.TEST.BATCH_SIZE": _AT_LEAST_1,
    "INPUT.RRCROP_SCALE": ("the least and the most area, such as (0.08, 1.0)", _is_range),
    "OPTIM.LR": ("above 0", lambda x: x > 0),
    "OPTIM.MAX_EPOCH": _AT_LEAST_0,
    "OPTIM.STEPSIZE": ("one or more epochs, such as (20,)", lambda xs: {type(x) for x in xs} == {int}),
    "TRAIN.PRINT_FREQ": _AT_LEAST_1,
}

# Upstream's files and scripts set these, and they change nothing there either for CLIP's prompts.
WITHOUT_EFFECT = {
    "VERBOSE",
    "MODEL.HEAD.NAME",
    "DATASET.SOURCE_DOMAINS",
    "DATASET.TARGET_DOMAINS",
    "TRAINER.COOP.ALPHA",
    "TRAINER.VPT.CTX_INIT",
    "LOSS.GM",
    "LOSS.NAME",
    "LOSS.ALPHA",
}

# A model records these, and they change nothing once it is trained. A key that ends in a dot stands for its node.
TRAINING_ONLY = (
    "OPTIM.",
    "DATALOADER.TRAIN_X.",
    "LOSS.",
    "TRAINER.PROTECT.",
    "TRAINER.COOP.W",
    "TRAINER.TCP.KG_WEIGHT",
    "TRAINER.LORA.PATCH_SHARE",
    "TRAINER.LORA.BY_NAME",
    *(f"TRAINER.PROMPTSRC.{name}" for name in ("TEXT_LOSS_WEIGHT", "IMAGE_LOSS_WEIGHT", "GPA_MEAN", "GPA_STD")),
    *(f"TRAINER.DAPT.{name}" for name in ("TXT_BETA", "VIS_BETA", "TXT_RBF_T", "VIS_DROPOUT")),
)

# A run may be resumed with other values of these: none changes its result.
INCIDENTAL = {
    "OUTPUT_DIR",
    "RESUME",
    "USE_CUDA",
    "DATASET.ROOT",
    "DATALOADER.NUM_WORKERS",
    "DATALOADER.TEST.BATCH_SIZE",
    "TRAIN.PRINT_FREQ",
    "TRAIN.CHECKPOINT_SECONDS",
    "TRAIN.CUDA_GRAPH",
    "TRAIN.COMPILE_FROM_STEPS",
    "TRAIN.TENSORBOARD",
    "TRAIN.PROGRESS_BAR",
    "EVAL.MODEL_DIR",
}

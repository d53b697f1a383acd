import os
from pathlib import Path

import pytest

# Most tests ask for a CPU's exact results. CUDA reads this once, perhaps during an import.
if not os.environ.get("ON_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# A machine may ask the hub's client to wait for years, but httpcore2 passes that to epoll, which raises past 24 days.
if "HF_HUB_ETAG_TIMEOUT" in os.environ:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ["HF_HUB_ETAG_TIMEOUT"]), 24 * 60 * 60))

from benchmarks.gpu import TWO_BLOCK_PROMPTS
from protect.encoders.backbone import Backbone, _in_use
from tests.support import SHARED, TAXONOMY, write_backbone, write_dataset, write_photos


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PROTECT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def unopened_backbones():
    """As in a new process. Towers are built at their first use, and one left by another test would hide that."""
    _in_use.clear()


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    return SHARED / "data"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random open_clip model."""
    return str(write_backbone(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def backbone(tiny):
    return Backbone(tiny, "fp32")


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """Six classes in Caltech101's layout, with a tree over them in tree.txt."""
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Nested folders, under train/ and test/."""
    folder = tmp_path_factory.mktemp("photos")
    for seed, split in enumerate(("train", "test")):
        write_photos(folder / split, TAXONOMY, 6, seed)
    return folder


@pytest.fixture
def settings(tiny, data_root, tmp_path):
    return {
        "TRAINER.NAME": "CoOp_ProTeCt",
        "MODEL.BACKBONE.NAME": tiny,
        "MODEL.PRECISION": "fp32",
        "DATASET.NAME": "Caltech101",
        "DATASET.ROOT": str(data_root),
        "DATASET.TREE": str(Path(data_root) / "tree.txt"),
        "DATASET.NUM_SHOTS": 4,
        "DATALOADER.TRAIN_X.BATCH_SIZE": 8,
        "OPTIM.MAX_EPOCH": 3,
        "OPTIM.LR": 0.003,
        "OUTPUT_DIR": str(tmp_path / "run"),
        "SEED": 1,
        "TRAIN.TENSORBOARD": False,
        **TWO_BLOCK_PROMPTS,
        "TRAINER.TCP.BLOCK": 2,
    }

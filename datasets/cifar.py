"""CIFAR-100 (Krizhevsky, 2009), under ProTeCt's tree."""

import pickle
from pathlib import Path

from PIL import Image
from yacs.config import CfgNode

from protect.atomic import appearing
from protect.datasets.base import DatasetBase, read_class_folders
from protect.datasets.published import Published
from protect.datasets.registry import DATASET_REGISTRY
from protect.datasets.splits import few_shot


@DATASET_REGISTRY.register()
class Cifar100(DatasetBase):
    def __init__(self, cfg: CfgNode) -> None:
        root = Path(cfg.DATASET.ROOT)
        self.download(root)
        published = Published(root, "cifar100")
        leaves = sorted(published.tree.leaf_nodes, key=published.tree.names.__getitem__)
        tree = published.tree.pruned_to(leaves)
        folders = [tree.names[leaf] for leaf in leaves]
        train, test = (read_class_folders(root / "cifar100" / split, folders, folders) for split in ("train", "test"))
        train, _ = few_shot(train, [], cfg.DATASET.NUM_SHOTS, cfg.SEED)
        super().__init__(train, test=test, tree=tree, cuts=published.cuts(cfg.DATASET.NUM_CUTS))

    @staticmethod
    def download(root: Path) -> None:
        for split in ("train", "test"):
            if not (root / "cifar100" / split).is_dir():
                _write_images(root / "cifar100", split)


def _write_images(folder: Path, split: str) -> None:
    from torchvision.datasets import CIFAR100

    try:
        source = CIFAR100(str(folder), train=split == "train", download=True)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"Cannot download CIFAR-100 ({error}). Put {CIFAR100.filename} from {CIFAR100.url} in {folder}, "
            f"or the images in {folder}/{{train,test}}/<class>/."
        ) from error
    # torchvision drops the file names, which order the images. It has checked and unpickled this same file.
    with (folder / source.base_folder / split).open("rb") as file:
        names = pickle.load(file, encoding="latin1")["filenames"]
    with appearing(folder / split) as partial:
        for name in source.classes:
            (partial / name).mkdir(parents=True)
        for pixels, label, name in zip(source.data, source.targets, names, strict=True):
            Image.fromarray(pixels).save(partial / source.classes[label] / name)

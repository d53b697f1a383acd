"""CoOp's datasets other than ImageNet, from its folder layout and split files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from yacs.config import CfgNode

from protect.datasets.base import DatasetBase, Datum, class_names, require
from protect.datasets.downloads import DRIVE_URL, download, unpack
from protect.datasets.registry import DATASET_REGISTRY
from protect.datasets.splits import few_shot, read_cache, shot_cache
from protect.hierarchy.tree import Tree

SPLITS = ("train", "val", "test")
OXFORD = "https://www.robots.ox.ac.uk/~vgg/data"


@dataclass(frozen=True)
class Archive:
    url: str  # empty where it has no home any more
    member: str  # the folder in it that holds the images
    checksum: str | None = None
    file_name: str = ""
    inner: str = ""  # an archive within that folder, which holds the images instead


class SplitFileDataset(DatasetBase):
    """A dataset whose `split_zhou_<name>.json` lists [path, label, class name] for train, val and test."""

    folder: ClassVar[str]
    images: ClassVar[str] = "images"
    split_id: ClassVar[str] = ""
    archive: ClassVar[Archive | None] = None

    def __init__(self, cfg: CfgNode) -> None:
        root, shots = Path(cfg.DATASET.ROOT), cfg.DATASET.NUM_SHOTS
        folder = root / self.folder
        require(folder / self.images, self.how_to_get(root))
        train, val, test = self.read_splits(folder)
        tree = Tree.flat(class_names(train))
        if (cache := shot_cache(folder, shots, cfg.SEED)).exists():
            cached = read_cache(cache, folder)
            train, val = cached["train"], cached["val"]
        else:
            train, val = few_shot(train, val, shots, cfg.SEED)
        super().__init__(train, val, test, tree)

    @classmethod
    def split_file(cls, folder: Path) -> Path:
        return folder / f"split_zhou_{cls.__name__}.json"

    def read_splits(self, folder: Path) -> list[list[Datum]]:
        how = f"Run `protect download {type(self).__name__}`, or fetch {DRIVE_URL.format(self.split_id)}."
        path, images = require(self.split_file(folder), how), folder / self.images
        try:
            lists = json.loads(path.read_bytes())
            return [[Datum(f"{images}/{file}", int(label), 0, name) for file, label, name in lists[s]] for s in SPLITS]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a CoOp split file ({error!r}). Delete it. {how}") from error

    @classmethod
    def how_to_get(cls, root: Path) -> str:
        source = f", or unpack {cls.archive.url} there" if cls.archive else ""
        return f"Run `protect download {cls.__name__} --root {root}`{source}."

    @classmethod
    def download(cls, root: Path) -> None:
        folder, archive = root / cls.folder, cls.archive
        if cls.split_id and not cls.split_file(folder).exists():
            download(DRIVE_URL.format(cls.split_id), cls.split_file(folder))
        if archive and not (folder / cls.images).exists():
            packed = root / (archive.file_name or archive.url.rpartition("/")[2])
            if archive.url and not packed.exists():
                download(archive.url, packed, archive.checksum)
            require(packed, cls.how_to_get(root))
            if archive.inner:
                if not (folder / archive.member).exists():
                    unpack(packed, archive.member, folder / archive.member)
                unpack(folder / archive.member / archive.inner, cls.images, folder / cls.images)
            else:
                unpack(packed, archive.member, folder / cls.images)
        require(folder / cls.images, cls.how_to_get(root))


@DATASET_REGISTRY.register()
class Caltech101(SplitFileDataset):
    folder, images, split_id = "caltech-101", "101_ObjectCategories", "1hyarUivQE36mY6jSomru6Fjd-JzwcCzN"
    archive = Archive(
        "https://data.caltech.edu/records/mzrjq-6wc02/files/caltech-101.zip",
        "caltech-101",
        "md5:3138e1922a9193bfa496528edbbc45d0",
        inner="101_ObjectCategories.tar.gz",
    )


@DATASET_REGISTRY.register()
class OxfordPets(SplitFileDataset):
    folder, split_id = "oxford_pets", "1501r8Ber4nNKvmlFVQZ8SeUHTcdTTEqs"
    archive = Archive(f"{OXFORD}/pets/data/images.tar.gz", "images", "md5:5c4f3ee8e5d25df40f4fd59a7f44e54c")


@DATASET_REGISTRY.register()
class StanfordCars(SplitFileDataset):
    folder, images, split_id = "stanford_cars", "", "1ObCFbaAgVu0I-k_Au-gIUcefirdAuizT"

    @classmethod
    def how_to_get(cls, root: Path) -> str:
        return f"Its authors no longer host it: put cars_train/ and cars_test/ from a mirror in {root / cls.folder}."

    @classmethod
    def download(cls, root: Path) -> None:
        super().download(root)
        require(root / cls.folder / "cars_train", cls.how_to_get(root))


@DATASET_REGISTRY.register()
class OxfordFlowers(SplitFileDataset):
    folder, images, split_id = "oxford_flowers", "jpg", "1Pp0sRXzZFZq15zVOzKjKBu4A9i01nozT"
    archive = Archive(f"{OXFORD}/flowers/102/102flowers.tgz", "jpg", "md5:52808999861908f626f3c1f4e79d11fa")


@DATASET_REGISTRY.register()
class Food101(SplitFileDataset):
    folder, split_id = "food-101", "1QK0tGi096I0Ba6kggatX1ee6dJFIcEJl"
    archive = Archive(
        "http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz", "food-101/images", "md5:85eeb15f3717b99a5da872d97d918f87"
    )


@DATASET_REGISTRY.register()
class SUN397(SplitFileDataset):
    folder, images, split_id = "sun397", "SUN397", "1y2RD81BYuiyvebdN-JymPfyWYcd8_MUq"
    archive: ClassVar[Archive] = Archive(
        "", "SUN397", "md5:8ca2778205c41d23104230ba66911c7a", file_name="SUN397.tar.gz"
    )

    @classmethod
    def how_to_get(cls, root: Path) -> str:
        return (
            f"Its authors no longer host it. Put a copy of {cls.archive.file_name} ({cls.archive.checksum}) in {root} "
            f"and run `protect download SUN397 --root {root}`, or put its folders a/ to y/ in "
            f"{root / cls.folder / cls.images}. Copies that are split into train and test, or renamed, do not fit."
        )


@DATASET_REGISTRY.register()
class DescribableTextures(SplitFileDataset):
    folder, split_id = "dtd", "1u3_QfB467jqHgNXC00UIzbLZRQCg2S7x"
    archive = Archive(f"{OXFORD}/dtd/download/dtd-r1.0.1.tar.gz", "dtd/images", "md5:fff73e5086ae6bdbea199a49dfb8a4c1")


@DATASET_REGISTRY.register()
class EuroSAT(SplitFileDataset):
    folder, images, split_id = "eurosat", "2750", "1Ip7yaCWFi0eaOFUGga0lUdVi_DDQth1o"
    archive = Archive(
        "https://huggingface.co/datasets/torchgeo/eurosat/resolve/c877bcd43f099cd0196738f714544e355477f3fd/EuroSAT.zip",
        "2750",
        "md5:c8fa014336c82ac7804f0398fcb19387",
    )


@DATASET_REGISTRY.register()
class UCF101(SplitFileDataset):
    folder, images, split_id = "ucf101", "UCF-101-midframes", "1I0S0q91hJfsV9Gf4xDIjgDq4AqBNJb1y"
    archive = Archive(DRIVE_URL.format("10Jqome3vtUA2keJkNanAiFpgbyC9Hc2O"), images, file_name=f"{images}.zip")


@DATASET_REGISTRY.register()
class FGVCAircraft(SplitFileDataset):
    folder, images = "fgvc_aircraft", ""
    archive = Archive(f"{OXFORD}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz", "fgvc-aircraft-2013b/data")

    def read_splits(self, folder: Path) -> list[list[Datum]]:
        def lines(name: str) -> list[str]:
            text = require(folder / name, "It comes with the images.").read_text(encoding="utf-8-sig")
            return list(filter(None, map(str.strip, text.splitlines())))

        label_of = {name: label for label, name in enumerate(lines("variants.txt"))}
        splits = ([line.split(" ", 1) for line in lines(f"images_variant_{split}.txt")] for split in SPLITS)
        return [[Datum(f"{folder}/images/{id_}.jpg", label_of[name], 0, name) for id_, name in rows] for rows in splits]

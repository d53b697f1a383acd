"""Bring models of format version 1 to the present form. They give the answers that they gave."""

import hashlib

import torch
import torch.nn.functional as F

from protect.classifier.head import Head, Leaves, NameMap
from protect.classifier.kernel import Kernel, Standardizer
from protect.classifier.saved_model import SavedModel

PHOTOS_ASSUMED = 16.0  # version 1 did not record how many a leaf had


def _name_hash(name: str) -> int:
    spoken = " ".join(name.replace("_", " ").lower().split())
    return int.from_bytes(hashlib.sha256(spoken.encode(errors="replace")).digest()[:7])


def head_from_format_1(saved: SavedModel, logit_scale: float) -> Head:
    """Its rows belonged to hashes of prompt texts, and had no column for the normaliser."""
    old, tree = {key.removeprefix("method."): tensor for key, tensor in saved.tensors.items()}, saved.tree
    kernel = Kernel(old["kernel.directions"].T, old["kernel.damping"], old["kernel.landmarks"])
    count, centre = len(kernel.landmarks), logit_scale * old["text_centre"]

    row_of = {hashed: row for row, hashed in enumerate(old["name_hashes"].tolist())}
    rows = F.pad(old["name_vectors"][[row_of[_name_hash(text)] for text in tree.texts[1:]]], (0, 1, 1, 0))
    own = rows[tree.leaves]
    photos = PHOTOS_ASSUMED * own[:, :count].any(-1)
    leaves = Leaves(kernel, own, own[:, count:-2] + centre, photos, torch.zeros(0, len(centre)))

    offset = torch.cat([torch.zeros(count), -centre, old["unseen_bonus"], torch.zeros(1)])
    name_map = NameMap(torch.tensor(logit_scale), 0 * centre, offset)
    return Head(Standardizer(old["kernel.mean"], old["kernel.scale"]), leaves, rows[~tree.is_leaf], name_map)

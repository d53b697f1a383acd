"""Small models, pictures and datasets for the tests."""

import json
import os
import subprocess
import sys
import threading
import zlib
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

from protect.hierarchy.tree import ROOT
from protect.trainers.config import build_config
from protect.trainers.registry import TRAINER_REGISTRY

REPO = Path(__file__).resolve().parent.parent
SHARED = REPO.parent / "shared"
FIXTURES = REPO / "tests/fixtures"
TAXONOMY = [
    "animal/mammal/dog",
    "animal/mammal/cat",
    "animal/bird/owl",
    "animal/bird/snow_goose",
    "vehicle/car",
    "tree",
]
COLOURS = [(220, 30, 30), (220, 150, 30), (30, 200, 30), (30, 200, 200), (30, 30, 220), (200, 30, 200)]


def write_backbone(folder, seed=0, preprocess=None, **changes):
    """Its widths, embedding and image size all differ, so that swapped axes show."""
    config = {
        "embed_dim": 24,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "layers": 3, "width": 48, "head_width": 16, "patch_size": 8},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 3},
    } | changes
    model = open_clip.CLIP(**config)
    # NumPy's legacy generator never changes, so the saved models among the fixtures keep their backbone.
    for name, parameter in model.named_parameters():
        noise = np.random.RandomState([seed, zlib.crc32(name.encode())]).normal(size=parameter.shape)
        is_gain = parameter.dim() == 1 and name.endswith("weight")
        scale = parameter[0].numel() ** -0.5 if parameter.dim() > 1 and "embedding" not in name else 0.05
        parameter.data = torch.tensor(3.0 if name == "logit_scale" else is_gain + scale * noise).float()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocess or {}}))
    return folder


def picture(colour, seed, size=(40, 36)):
    noise = np.random.default_rng(seed).normal(0, 25, (*size[::-1], 3))
    return Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8))


def scene(colour, seed):
    """Patches of other colours on the class's own, so that two are no more alike than photos of two scenes are."""
    patches = np.random.default_rng([*np.atleast_1d(seed), 1]).normal(0, 90, (4, 4, 3))
    patches -= patches.mean((0, 1))
    return Image.fromarray((patches + 128 + 0.4 * (np.array(colour) - 128)).clip(0, 255).astype(np.uint8)).resize(
        (40, 36), Image.Resampling.NEAREST
    )


def write_photos(folder, classes, count, seed=0, draw=picture):
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            draw(COLOURS[label % len(COLOURS)], (seed, label, index)).save(folder / name / f"{index}.png")
    return folder


def write_dataset(root, folder="caltech-101", images="101_ObjectCategories", name="Caltech101"):
    classes = [path.rpartition("/")[2] for path in TAXONOMY]
    write_photos(root / folder / images, classes, 12)
    parts = {"train": range(6), "val": range(6, 8), "test": range(8, 12)}
    split = {
        part: [[f"{cls}/{index}.png", label, cls] for label, cls in enumerate(classes) for index in indices]
        for part, indices in parts.items()
    }
    (root / folder / f"split_zhou_{name}.json").write_text(json.dumps(split))
    (root / "tree.txt").write_text("\n".join(TAXONOMY))
    return root


def is_cut(tree, mask):
    return not mask[ROOT] and bool((tree.sum_along_paths(mask.int())[tree.leaves] == 1).all())


def build_trainer(settings):
    cfg = build_config(settings)
    return TRAINER_REGISTRY.get(cfg.TRAINER.NAME)(cfg)


def words(settings):
    return [str(word) for pair in settings.items() for word in pair]


def run(*command, cwd=REPO, check=True, **environment):
    """A command in a new process, with this interpreter first on the path."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path} | {key: str(value) for key, value in environment.items()}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, encoding="utf-8")
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


@contextmanager
def serving(folder):
    """A loopback server's address, and the list of paths asked of it."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()

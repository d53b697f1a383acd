import json
import re
import socket
import sys

import pytest
import torch
from safetensors.torch import load_file

from protect.cli import main
from protect.configs.merge import flatten
from protect.trainers.launch import launch
from tests.support import TAXONOMY, run, scene, words, write_photos

CASES = [
    {"TRAINER.NAME": "CoOp_ProTeCt"},
    {
        "TRAINER.NAME": "CoOp",
        "TRAINER.COOP.CSC": True,
        "DATASET.SUBSAMPLE_CLASSES": "base",
        "DATASET.TEST_PER_CLASS": 3,
    },
    {"TRAINER.NAME": "CoCoOp_ProTeCt", "DATALOADER.TRAIN_X.BATCH_SIZE": 1, "OPTIM.MAX_STEPS": 4},
    {"TRAINER.NAME": "PromptSRC_ProTeCt", "INPUT.TRANSFORMS": ["random_resized_crop"]},
    {"TRAINER.NAME": "ProGrad_ProTeCt"},
    {"TRAINER.NAME": "TCP"},
]


def torchrun(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return run(sys.executable, "-m", "torch.distributed.run", *options, *command, GLOO_SOCKET_IFNAME=interface)


# The machine claims a GPU that must not be touched, and the dataset is slow to unpack and takes no lock.
PLUGIN = """
import os, shutil, time
import torch
from protect.datasets.coop import Caltech101
from protect.datasets.registry import DATASET_REGISTRY

torch.optim.SGD([torch.zeros(1)]).step()  # whatever this imports sees the machine as it is
real = torch.cuda.is_available
torch.cuda.is_available = lambda: not torch.distributed.is_initialized() or real()
torch.cuda.set_device = None

@DATASET_REGISTRY.register()
class Unpacked(Caltech101):
    split_file = Caltech101.split_file

    def __init__(self, cfg):
        if not os.path.exists(cfg.DATASET.ROOT):
            print("unpacking", flush=True)
            time.sleep(1)
            shutil.copytree({source!r}, cfg.DATASET.ROOT)
        super().__init__(cfg)
"""


def test_cpu_processes_leave_the_gpu_alone_and_one_of_them_unpacks(settings, data_root, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN.format(source=str(data_root)))
    settings |= {"DATASET.NAME": "Unpacked", "DATASET.ROOT": tmp_path / "data", "USE_CUDA": False}
    done = torchrun("train.py", "--plugin", tmp_path / "plugin.py", *words(settings))
    assert done.stdout.count("unpacking") == 1
    assert json.loads((tmp_path / "run/metrics.json").read_text())["images"] == 24


def test_two_processes_give_what_one_gives(settings, tmp_path):
    # Plain SGD, whose weights move by exactly the gradients. Seven images and eleven names share out unevenly.
    settings |= {
        "OPTIM.NAME": "sgd",
        "OPTIM.LR": 1e-4,
        "DATALOADER.TRAIN_X.BATCH_SIZE": 7,
        "OPTIM.MAX_EPOCH": 1,
        "USE_CUDA": False,
    }
    jobs = [settings | case | {"OUTPUT_DIR": str(tmp_path / f"two{index}")} for index, case in enumerate(CASES)]
    torchrun("-m", "tests.two_processes", json.dumps(jobs))

    for index, job in enumerate(jobs):
        start, one, two = (tmp_path / f"{name}{index}" for name in ("start", "one", "two"))
        launch(job | {"OUTPUT_DIR": start, "OPTIM.MAX_STEPS": 0})
        metrics = launch(job | {"OUTPUT_DIR": one})
        assert dict(flatten(json.loads((two / "metrics.json").read_text()))) == pytest.approx(dict(flatten(metrics)))
        alone, shared = (list(map(float, re.findall(r"loss (\S+)", (f / "log.txt").read_text()))) for f in (one, two))
        assert alone
        assert shared == pytest.approx(alone, abs=2e-4)
        initial, *final = (
            torch.cat([t.flatten() for t in load_file(f / "model.safetensors").values()]) for f in (start, one, two)
        )
        assert (final[0] - final[1]).norm() < 1e-3 * (final[0] - initial).norm()


def test_two_processes_fit_predict_and_evaluate_as_one_does(tiny, photos, tmp_path, monkeypatch, capsys):
    train, test, runs = write_photos(tmp_path / "train", TAXONOMY, 5, draw=scene), photos / "test", []
    for name in ("one", "two"):
        options = ["--set", "MODEL.PRECISION", "fp32", "--batch-size", 7]
        commands = [
            ["fit", train, "--out", tmp_path / name, "--backbone", tiny, *options],
            ["evaluate", tmp_path / name, test, *options],
            ["predict", tmp_path / name, test, *options],
        ]
        runs.append([list(map(str, command)) for command in commands])
    assert not any(map(main, runs[0]))
    monkeypatch.setenv("PROTECT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "job.py").write_text(
        "import json, sys; from protect import distributed; from protect.cli import main\n"
        "with distributed.process_group(False): sys.exit(any(map(main, json.loads(sys.argv[1]))))"
    )
    shared = torchrun(tmp_path / "job.py", json.dumps(runs[1])).stdout
    assert shared.replace(str(tmp_path / "two"), str(tmp_path / "one")) == capsys.readouterr().out

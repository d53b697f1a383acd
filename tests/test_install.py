"""The package, installed from a wheel or a git URL and used elsewhere, and the checkout without installing it."""

import os
import shutil
import sys
import sysconfig
import zipfile

import pytest

from tests.support import REPO, run

LIBRARIES = sysconfig.get_path("purelib")
PIP, OFFLINE = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The checkout as it stands, as a repository of its own."""
    folder = tmp_path_factory.mktemp("install") / "source"
    shutil.copytree(
        REPO, folder, symlinks=True, ignore=shutil.ignore_patterns(".?*", "data", "output", "build", "*.egg-info")
    )
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m all"):
        run("git", *command.split(), cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    run(*PIP, "wheel", *OFFLINE, "-w", source.parent, source)
    return next(source.parent.glob("*.whl"))


def bare_python(*arguments, path, cwd):
    """With -S no .pth file runs, so the editable install is out of sight and the libraries are not."""
    return run(sys.executable, "-S", *arguments, cwd=cwd, PYTHONPATH=f"{path}:{LIBRARIES}")


def test_the_wheel_has_one_top_level_name(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"protect"}
    assert {"protect/py.typed", "protect/report.html", "protect/configs/trainers/DAPT/datasets/dtd.yaml"} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)


def test_the_bare_command_lists_the_others_and_the_version_is_the_wheels(wheel):
    assert "train a classifier" in run(sys.executable, "-m", "protect").stdout
    assert run(sys.executable, "-m", "protect", "--version").stdout.split()[1] == wheel.name.split("-")[1]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_works_outside_the_checkout(origin, wheel, source, tiny, photos, data_root, tmp_path):
    address = wheel if origin == "wheel" else f"git+{source.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--target", tmp_path / "site", address)
    commands = [
        f"demo --backbone {tiny}",
        f"fit {photos}/train --out model --backbone {tiny}",
        f"evaluate model {photos}/test --report report.html",
        f"predict model {photos}/test/tree",
        "tree show model",
        f"train --root {data_root} --backbone {tiny} --trainer CoOp --config-file configs/trainers/CoOp/vit_b16.yaml "
        "--dataset-config-file configs/datasets/caltech101.yaml OPTIM.MAX_EPOCH 1",
    ]
    code = "import sys, protect.cli as c; print(c.__file__); sys.exit(any(c.main(a.split()) for a in sys.argv[1:]))"
    done = bare_python("-c", code, *commands, path=tmp_path / "site", cwd=tmp_path)
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert "HCA by name" in done.stdout
    assert (tmp_path / "output/metrics.json").exists()


def test_an_uninstalled_clone_runs_and_leaves_the_name_datasets_alone(tmp_path):
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets/__init__.py").write_text("OWNER = 'someone else'")
    code = "import datasets, protect.datasets.base; print(datasets.OWNER)"
    assert bare_python("-c", code, path=tmp_path, cwd=REPO).stdout == "someone else\n"
    assert "--eval-only" in bare_python("train.py", "--help", path=tmp_path, cwd=REPO).stdout


def test_a_plugin_is_found_by_its_entry_point(tmp_path):
    shutil.copy(REPO / "docs/examples/tethered.py", tmp_path)
    (tmp_path / "tethered-1.dist-info").mkdir()
    (tmp_path / "tethered-1.dist-info/METADATA").write_text("Name: tethered\nVersion: 1\n")
    (tmp_path / "tethered-1.dist-info/entry_points.txt").write_text("[protect.plugins]\ntethered = tethered\n")
    assert "Tethered_ProTeCt" in run(sys.executable, "train.py", check=False, PYTHONPATH=tmp_path).stderr

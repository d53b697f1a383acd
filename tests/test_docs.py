"""The manual's `bash` and `python` examples, run in order on the tiny model. Its `sh` ones need real datasets."""

import os
import re
import shlex

import pytest

from protect.cli import main
from tests import test_wordnet
from tests.support import REPO, TAXONOMY, picture, write_photos

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```(bash|python)\n(.*?)```", re.DOTALL)


@pytest.fixture
def workspace(tiny, photos, data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PROTECT_CACHE", str(tmp_path / "cache"))
    for module in ("inspection", "checkpoints"):  # in this order, or importing the first would keep the stand-in
        monkeypatch.setattr(f"protect.encoders.{module}.resolve", lambda _: (f"local-dir:{tiny}", None))
    links = {"photos": photos / "train", "held-out": photos / "test", "data": data_root, "docs": REPO / "docs"}
    for name, target in (links | {"taxonomy.txt": data_root / "tree.txt"}).items():
        os.symlink(target, name)
    write_photos(tmp_path / "flat", [path.rpartition("/")[2] for path in TAXONOMY], 4)
    (tmp_path / "labels.csv").write_text("".join(f"{path},{path.parent.name}\n" for path in tmp_path.glob("flat/*/*")))
    write_photos(tmp_path / "unlabelled", ["a", "b", "c"], 3, seed=2)
    write_photos(tmp_path / "arrivals", ["bird/parrot"], 3, seed=3)
    os.mkdir("new")
    picture((200, 30, 30), 0).save("new/photo.jpg")


@test_wordnet.pytestmark
@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda p: p.name)
def test_examples_run(workspace, page):
    for language, code in EXAMPLE.findall(page.read_text()):
        if language == "python":
            exec(code, {})
        else:
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                assert (program, main(arguments)) == ("protect", 0), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert all((REPO / script).exists() for script in re.findall(r"bash (\S+\.sh)", text))

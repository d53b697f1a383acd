import os
import re
import shutil
import subprocess

import pytest

import protect
from tests.support import write_photos

NAMES = ["<script>document.title='ran'<", "a/<img src=x onerror=document.title='ran'>", "a/=1+1"]
# Added to a copy of the page, to do what a reader would and write down what happened.
PROBE = """<script>addEventListener("load", () => {
  const group = document.querySelector("#tree details"), leaf = group.querySelector(".leaf");
  const shownBefore = leaf.checkVisibility();
  group.querySelector("summary").click();
  const images = [...document.images];
  document.body.dataset.probe = [document.title, shownBefore, leaf.checkVisibility(), images.length > 0,
    images.every(image => image.naturalWidth > 0), document.querySelector("polyline").points.length > 5];
})</script>"""


@pytest.fixture(scope="module")
def report(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    model = protect.fit(write_photos(folder / "train", NAMES, 8), backbone=tiny)
    # The classes swap colours, so there are confusions to show.
    model.evaluate(write_photos(folder / "test", NAMES[::-1], 3, seed=1), report=folder / "report.html")
    return folder / "report.html"


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = report.read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)"', page)} == {"data:"}


def test_the_page_in_chromium(report, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    (tmp_path / "page.html").write_text(report.read_text() + PROBE)
    quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags = [*quiet.split(), "--disable-component-update", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    done = subprocess.run(
        [browser, *flags, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert 'data-probe="Evaluation of KernelHead,true,false,true,true,true"' in done.stdout

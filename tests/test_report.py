import html
import os
import re
import shutil
import subprocess

import pytest
from scipy.stats import binomtest

import protect
from protect.hierarchy.analysis import wilson_interval
from tests.support import write_photos

NAMES = ["<script>document.title='ran'<", "a/`<img src=x onerror=document.title='ran'>`", "a/=1+1" + "_long" * 12]
# Added to a copy of the page, to do what a reader would and write down what happened.
PROBE = """<script>addEventListener("load", () => {
  const group = document.querySelector("#tree details"), leaf = group.querySelector(".leaf");
  const shownBefore = leaf.checkVisibility();
  group.querySelector("summary").click();
  const images = [...document.images];
  document.body.dataset.probe = [document.title, shownBefore, leaf.checkVisibility(), images.length > 0,
    images.every(image => image.naturalWidth > 0), document.querySelector("polyline").points.length > 5];
})</script>"""
# A headless window has a least width, and a frame has none.
PHONE = """<iframe width="340" srcdoc="{page}" onload="const page = this.contentDocument.documentElement;
  page.querySelectorAll('details').forEach(details => details.open = true);
  document.body.dataset.probe = [page.scrollWidth <= page.clientWidth, page.querySelectorAll('img').length > 0]"></iframe>"""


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


def test_the_page_opens_with_what_to_do(report):
    findings = html.unescape(report.read_text().partition('id="findings"')[2].partition("</ul>")[0])
    assert "right for 33% of these images" in findings
    assert "most need photos" in findings
    assert "in 3 of its 3 images" in findings


def test_each_classs_figures_and_training_photos(tiny, tmp_path):
    model = protect.fit(write_photos(tmp_path / "train", ["dog", "cat", "owl"], 2), backbone=tiny)
    write_photos(tmp_path / "test", ["dog", "cat"], 4, seed=1)
    (tmp_path / "test/dog/0.png").rename(tmp_path / "test/cat/dog.png")
    shutil.copy(tmp_path / "train/owl/0.png", tmp_path / "train/dog/0.png")  # no longer the photo that it was
    (tmp_path / "train/cat/0.png").unlink()
    cat, dog, owl = model.evaluate(tmp_path / "test", report=tmp_path / "r.html")["by_class"]
    figures = [[row[key] for key in ("training_images", "images", "accuracy", "precision")] for row in (cat, dog, owl)]
    assert figures == [[2, 5, 80, 100], [2, 3, 100, 75], [2, 0, None, None]]
    assert cat["taken_for"] == {"path": ["dog"], "images": 1}
    assert re.findall(r'alt="([^"]*)"', (tmp_path / "r.html").read_text()) == ["dog.png", "1.png", "1.png"]


@pytest.mark.parametrize(("right", "count"), [(0, 3), (4, 5), (50, 50)])
def test_the_interval_is_scipys(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert wilson_interval(right, count) == pytest.approx([100 * end for end in expected], abs=0.01)


def in_chromium(page, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    (tmp_path / "page.html").write_text(page)
    quiet = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags = [*quiet.split(), "--disable-component-update", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    done = subprocess.run(
        [browser, *flags, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    return re.search(r'<body data-probe="([^"]*)"', done.stdout)[1]


def test_the_page_in_chromium(report, tmp_path):
    assert in_chromium(report.read_text() + PROBE, tmp_path) == "Evaluation of KernelHead,true,false,true,true,true"


def test_both_pages_fit_a_phone(report, tiny, tmp_path):
    protect.inspect(report.parent / "train", against=report.parent / "train", report=tmp_path / "i.html", backbone=tiny)
    for page in (report, tmp_path / "i.html"):
        assert "<script" not in page.read_text()
        assert in_chromium(PHONE.format(page=html.escape(page.read_text())), tmp_path) == "true,true"

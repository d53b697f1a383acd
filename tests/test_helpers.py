"""Decoding in other processes gives what the threads alone would."""

import io
import os
import sys
from functools import partial

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image, ImageFile

from protect.encoders import helpers, workers
from protect.encoders.entries import Entry, View, checked, prepared, source_of
from protect.encoders.pictures import Augmentation
from protect.encoders.pipeline import Pipeline, unreadable_among
from tests.helpers_work import fatal_to_a_helper, signed
from tests.support import REPO, picture, run

THREADS = helpers.ENOUGH_THREADS + 1


@pytest.fixture(autouse=True)
def at_once(monkeypatch, tmp_path):
    monkeypatch.setattr(helpers, "CALLS_WITHOUT_HELP", 0)
    monkeypatch.chdir(tmp_path)
    picture((200, 50, 50), 0).save("small.jpg")


def were_helped(pictures):
    return [entry.key != os.getpid() for entry in helpers.with_helpers(signed, THREADS)(pictures)]


def test_the_entries_are_the_same_and_in_order(backbone, tmp_path):
    content = (tmp_path / "small.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(content[:-200])
    picture((0, 90, 0), 1).save("cached.png")
    cache = backbone.cache("helpers")
    work = partial(prepared, backbone.preprocessing, cache)
    cache.put({work(["cached.png"])[0].key: np.arange(3, dtype=np.float32)})
    view = View("small.jpg", Augmentation((0.1, 1.0), flip=True), "seed")
    held = [content, io.BytesIO(content), Image.open("small.jpg")]
    pictures = ["cut.jpg", view, *held, tmp_path / "small.jpg", "missing.jpg", "cached.png", "."]

    actual, expected = helpers.with_helpers(work, THREADS)(pictures), work(pictures)
    assert were_helped(pictures) == [False, True, False, False, False, True, False, True, False]
    assert [entry.picture for entry in actual] == list(map(source_of, pictures))
    assert [entry.is_cached for entry in actual].count(True) == 1
    for one, other in zip(actual, expected, strict=True):
        assert (one.key, str(one.error)) == (other.key, str(other.error))
        assert np.array_equal(one.pixels, other.pixels)
        assert np.array_equal(one.features, other.features)


def test_large_files_and_large_pictures_stay_under_the_threads_budget():
    picture((90, 90, 90), 0, (900, 900)).save("heavy.png")
    Image.new("RGB", (4000, 4000)).save("vast.png")
    assert os.path.getsize("vast.png") < helpers.LARGE_FILE_BYTES < os.path.getsize("heavy.png")
    assert were_helped(["heavy.png", "vast.png", "small.jpg"]) == [False, False, True]


def test_large_files_alone_start_no_process():
    picture((90, 90, 90), 0, (900, 900)).save("heavy.png")
    helpers._idle_helpers.cache_clear()
    assert were_helped(["heavy.png"] * 2) == [False, False]
    assert not helpers._idle_helpers(os.getpid())


def test_a_relative_path_follows_the_callers_folder(backbone, tmp_path, monkeypatch):
    work = partial(prepared, backbone.preprocessing, None)
    (before,) = helpers.with_helpers(work, THREADS)(["small.jpg"])
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    picture((0, 0, 200), 1).save("small.jpg")
    assert helpers.with_helpers(work, THREADS)(["small.jpg"])[0].key == work(["small.jpg"])[0].key != before.key


def test_what_the_host_taught_pillow_still_holds(tmp_path, monkeypatch):
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "small.jpg").read_bytes()[:-200])
    assert helpers.with_helpers(checked, THREADS)(["cut.jpg"])[0].error
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert not helpers.with_helpers(checked, THREADS)(["cut.jpg"])[0].error


def test_a_killed_helper_loses_nothing():
    work = helpers.with_helpers(partial(fatal_to_a_helper, os.getpid()), THREADS)
    assert [work(["small.jpg"]) for _ in range(2)] == [[Entry("small.jpg", os.getpid())]] * 2
    assert were_helped(["small.jpg"]) == [True]


def test_few_threads_and_short_streams_start_no_process(monkeypatch):
    assert helpers.with_helpers(signed, helpers.ENOUGH_THREADS) is signed
    monkeypatch.setattr(helpers, "CALLS_WITHOUT_HELP", 2)
    work = helpers.with_helpers(signed, THREADS)
    assert [work(["small.jpg"])[0].key == os.getpid() for _ in range(3)] == [True, True, False]


def test_an_interpreter_that_cannot_start_loses_nothing(monkeypatch):
    helpers._idle_helpers.cache_clear()
    monkeypatch.setattr(sys, "executable", "missing")
    assert were_helped(["small.jpg"]) == [False]


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_script_runs_once_and_its_helpers_are_light_and_end_with_it(tmp_path, ending):
    (tmp_path / "script.py").write_text(
        "import os\n"
        "from tests.helpers_work import locking_for_life\n"
        "from protect.encoders import helpers\n"
        "helpers.CALLS_WITHOUT_HELP = 0\n"
        f"print(*helpers.with_helpers(locking_for_life, 5)(['small.jpg'])[0].key, flush=True); {ending}\n"
    )
    done = run(sys.executable, "script.py", cwd=tmp_path, check=False, PYTHONPATH=REPO)
    assert (done.stdout, done.stderr) == ("-c False\n", "")
    FileLock("small.jpg").acquire(timeout=60)  # which the helper holds for as long as it lives


def test_a_stream_for_another_device_uses_them(backbone, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: THREADS)
    helpers._idle_helpers.cache_clear()
    views = [View("small.jpg", Augmentation((0.1, 1.0)), str(seed)) for seed in range(30)]

    def pixels(device):
        entries = Pipeline(backbone.preprocessing, torch.device(device))._entries(views, 8)
        return np.stack([entry.pixels for entry in entries]), bool(helpers._idle_helpers(os.getpid()))

    (expected, on_cpu), (actual, elsewhere) = pixels("cpu"), pixels("meta")
    assert (on_cpu, elsewhere) == (False, True)
    assert np.array_equal(actual, expected)


def test_the_check_before_training_names_the_same_files(monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: THREADS)
    helpers._idle_helpers.cache_clear()
    unreadable = unreadable_among(["small.jpg"] * 70 + ["missing.jpg"] + ["small.jpg"] * 30 + ["."])
    assert [entry.picture for entry in unreadable] == ["missing.jpg", "."]
    assert helpers._idle_helpers(os.getpid())

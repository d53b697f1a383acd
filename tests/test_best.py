"""What `--preset best` decides for itself."""

import re
import zlib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import protect
from protect import fit_job, forecast
from protect.classifier.photos import Role
from protect.encoders.backbone import Backbone
from protect.trainers.optim import one_cycle
from protect.trainers.progress import Progress
from tests import world
from tests.world import write

BRIEF = {"OPTIM.MAX_EPOCH": 1}


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        knowing = world.knowing_backbone(tmp_path_factory.mktemp("knowing"), monkeypatch)
        yield lambda images, **options: protect.fit(images, backbone=knowing, preset="best", settings=BRIEF, **options)


def test_it_adapts_only_where_there_are_mistakes_to_learn_from(fit, tmp_path, capsys):
    easy = write(tmp_path / "easy", {"cat/cat a": 12, "snake/snake a": 12})
    fit(easy).save(tmp_path / "model")
    assert re.search("will take up to.*stays as it is", capsys.readouterr().err, re.DOTALL)
    assert not protect.load(tmp_path / "model").classifier.changes_images
    assert fit(easy, trainer="LoRAHead").classifier.changes_images
    assert fit(write(tmp_path / "hard", 4)).classifier.changes_images


def test_the_adapters_see_a_bounded_even_sample_and_the_head_sees_all(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(fit_job, "MOST_ADAPTED_ON", 32)
    photos = fit(write(tmp_path, 8)).photos
    assert photos.targets[photos.roles == Role.SEEN].unique(return_counts=True)[1].tolist() == [2] * 16
    assert photos.is_fitted_on.sum() == 128


def test_names_that_are_only_ids_are_not_what_it_trains_towards(fit, tmp_path, monkeypatch):
    def pairs(name):
        return [(path, name(path.parent.name)) for path in sorted(tmp_path.rglob("*.png"))]

    accuracies, record = [], Progress.record
    monkeypatch.setattr(Progress, "record", lambda *given: accuracies.append(given[2]["acc"]) or record(*given))
    write(tmp_path, 8)
    assert not fit(pairs(lambda name: f"sku{zlib.crc32(name.encode())}")).settings["TRAINER.LORA.BY_NAME"]
    assert sum(accuracies) / len(accuracies) > 25  # right in training, where chance is 6
    assert fit(pairs(str)).settings["TRAINER.LORA.BY_NAME"]


def test_it_keeps_the_template_that_describes_the_photos(fit, tmp_path, monkeypatch):
    read = Backbone.read_prompts

    def vague_but_from_above(self, prompts, unit=True):
        is_apt = torch.tensor([["satellite" in template] for template, _ in prompts])
        return F.normalize(read(self, prompts) + 0.1 * ~is_apt, dim=-1)

    monkeypatch.setattr(Backbone, "read_prompts", vague_but_from_above)
    monkeypatch.setenv("PROTECT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Backbone, "text_cache", property(lambda self: self._cache("names")))
    fit(write(tmp_path / "photos", 2)).save(tmp_path / "model")
    assert "satellite" in protect.load(tmp_path / "model").classifier.recipe.reader.templates[1]


def test_the_wait_counts_every_tower_and_every_view(monkeypatch):
    monkeypatch.setattr(forecast, "_seconds_a_picture", lambda _, seconds: seconds)
    tower = SimpleNamespace(backbones=[SimpleNamespace(vit=3, preset_image=2), SimpleNamespace(preset_image=1)])
    assert "about 50 minutes" in forecast.describe_wait(tower, 100, 400)


def test_one_cycle_rises_and_falls_to_nothing_and_is_lower_in_a_long_run():
    rates = [one_cycle(step, 50) for step in range(51)]
    assert rates[:6] == sorted(rates[:6])
    assert rates[5:] == sorted(rates[5:], reverse=True)
    assert (rates[0] < 0.2, rates[5] > 0.95, rates[50]) == (True, True, 0)
    assert one_cycle(100, 200) == pytest.approx(rates[25] / 2)

"""What a command means in one method's own repository, and would not mean in the others'."""

from collections.abc import Mapping
from typing import Any

from protect.configs.merge import BUNDLED, read_settings
from protect.trainers.loading import TWIN_SUFFIX
from protect.trainers.prompts import DATASET_TEMPLATE

# CoOp's own repository takes only words for these. ProGrad's and KgCoOp's take True, for the dataset's template.
TEMPLATE_SWITCHES = {"CoOp": "TRAINER.COOP.CTX_INIT", "CoCoOp": "TRAINER.COCOOP.CTX_INIT"}


def as_upstream_means(settings: Mapping[str, Any]) -> dict[str, Any]:
    method = str(settings.get("TRAINER.NAME")).removesuffix(TWIN_SUFFIX)
    meant = _dataset_defaults(method, settings.get("DATASET.NAME")) | dict(settings)
    if (switch := TEMPLATE_SWITCHES.get(method)) and str(settings.get(switch)) == "True":
        meant[switch] = DATASET_TEMPLATE
    return meant


def _dataset_defaults(method: str, dataset: str | None) -> dict[str, Any]:
    """DAPT's repository keeps its rates in the datasets' files, which here serve every method."""
    files = map(read_settings, (BUNDLED / "trainers" / method / "datasets").glob("*.yaml"))
    return next((settings for settings in files if settings["DATASET.NAME"] == dataset), {})

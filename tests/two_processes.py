"""Run each of a list of settings, under torchrun."""

import json
import sys

from protect import distributed
from protect.trainers.launch import launch

with distributed.process_group(use_cuda=False):
    for settings in json.loads(sys.argv[1]):
        launch(settings)

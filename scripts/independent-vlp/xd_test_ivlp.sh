#!/usr/bin/env bash
# IVLP, trained on ImageNet and tested on another dataset.
source "$(dirname "$0")/../protocols.sh"
TRAINER=IVLP CFG=${CFG:-vit_b16_c2_ep5_batch4_2+2ctx}
arguments "DATASET SEED" "$@"
from_imagenet

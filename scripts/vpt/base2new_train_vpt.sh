#!/usr/bin/env bash
# VPT, trained on the base classes.
source "$(dirname "$0")/../protocols.sh"
TRAINER=VPT CFG=vit_b16_c2_ep5_batch4_4
arguments "DATASET SEED" "$@"
train_base

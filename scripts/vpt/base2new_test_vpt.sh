#!/usr/bin/env bash
# VPT, tested on the new classes.
source "$(dirname "$0")/../protocols.sh"
TRAINER=VPT CFG=vit_b16_c2_ep5_batch4_4
arguments "DATASET SEED" "$@"
test_new

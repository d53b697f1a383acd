#!/usr/bin/env bash
# VPT, with released weights, on base and new classes.
source "$(dirname "$0")/../protocols.sh"
TRAINER=VPT CFG=vit_b16_c2_ep5_batch4_4
arguments "DATASET SEED DIR" "$@"
test_both_halves

#!/usr/bin/env bash
# IVLP, tested on the new classes.
source "$(dirname "$0")/../protocols.sh"
TRAINER=IVLP CFG=${CFG:-vit_b16_c2_ep5_batch4_2+2ctx}
arguments "DATASET SEED" "$@"
test_new

#!/usr/bin/env bash
# IVLP, trained for other datasets and domains.
source "$(dirname "$0")/../protocols.sh"
TRAINER=IVLP CFG=${CFG:-vit_b16_c2_ep5_batch4_2+2ctx}
arguments "DATASET SEED" "$@"
few_shot

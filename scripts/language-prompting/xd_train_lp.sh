#!/usr/bin/env bash
# Deep language prompting, trained for other datasets and domains.
source "$(dirname "$0")/../protocols.sh"
TRAINER=IVLP CFG=vit_b16_c2_ep5_batch4_4ctx_language_only
arguments "DATASET SEED" "$@"
few_shot

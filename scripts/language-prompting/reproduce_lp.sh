#!/usr/bin/env bash
# Deep language prompting, with released weights, on base and new classes.
source "$(dirname "$0")/../protocols.sh"
TRAINER=IVLP CFG=vit_b16_c2_ep5_batch4_4ctx_language_only
arguments "DATASET SEED DIR" "$@"
test_both_halves

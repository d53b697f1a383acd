#!/usr/bin/env bash
# Deep language prompting, trained on the base classes.
source "$(dirname "$0")/../protocols.sh"
TRAINER=IVLP CFG=vit_b16_c2_ep5_batch4_4ctx_language_only
arguments "DATASET SEED" "$@"
train_base

#!/usr/bin/env bash
# CoOp at 4 shots, trained on the base classes.
source "$(dirname "$0")/../protocols.sh"
TRAINER=CoOp CFG=rn50_ep100 SHOTS=4
arguments DATASET "$@"
for SEED in $SEEDS; do train_base; done

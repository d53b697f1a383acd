#!/usr/bin/env bash
# CoOp at 4 shots, tested on the new classes.
source "$(dirname "$0")/../protocols.sh"
TRAINER=CoOp CFG=rn50_ep100 SHOTS=4
arguments DATASET "$@"
for SEED in $SEEDS; do test_new; done

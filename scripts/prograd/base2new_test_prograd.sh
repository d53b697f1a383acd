#!/usr/bin/env bash
# ProGrad at 4 shots, tested on the new classes.
source "$(dirname "$0")/../protocols.sh"
TRAINER=ProGrad CFG=rn50_ep100 SHOTS=4
arguments DATASET "$@"
for SEED in $SEEDS; do test_new; done

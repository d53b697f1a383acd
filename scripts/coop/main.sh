#!/usr/bin/env bash
# CoOp, few-shot.
source "$(dirname "$0")/../protocols.sh"
TRAINER=CoOp
context_arguments "$@"
each_seed "$DATASET/$(recipe)" few_shot

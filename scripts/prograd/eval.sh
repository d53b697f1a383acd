#!/usr/bin/env bash
# CoOp's 4-shot ImageNet models, on another dataset. TRAINER=ProGrad tests ProGrad's.
source "$(dirname "$0")/../protocols.sh"
arguments "DATASET CFG" "$@"
TRAINER=${TRAINER:-CoOp} SHOTS=4 VARIANT=/nctx16_cscFalse_ctpend
each_seed "evaluation/$(recipe)/$DATASET" from_imagenet

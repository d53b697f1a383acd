#!/usr/bin/env bash
# ProGrad, few-shot.
source "$(dirname "$0")/../protocols.sh"
TRAINER=ProGrad
context_arguments "$@"
# Its authors' published figures for these use a weaker projection.
case $DATASET/$SHOTS in
    oxford_flowers/8 | oxford_flowers/16 | dtd/8 | dtd/16 | eurosat/8 | eurosat/16)
        SETTINGS=(LOSS.LAMBDA 0.8 "${SETTINGS[@]}") ;;
esac
each_seed "$DATASET/$(recipe)" few_shot

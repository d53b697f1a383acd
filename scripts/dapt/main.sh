#!/usr/bin/env bash
# DAPT, few-shot, on the GPU of that number.
source "$(dirname "$0")/../protocols.sh"
TRAINER=DAPT
arguments "DATASET SHOTS CUDA_VISIBLE_DEVICES" "$@"
export CUDA_VISIBLE_DEVICES
case $DATASET/$SHOTS in
    imagenet/* | */1) CFG=vit_b16_ep50 ;;
    */2 | */4) CFG=vit_b16_ep100 ;;
    *) CFG=vit_b16 ;;
esac
each_seed "$DATASET/$(recipe)" few_shot

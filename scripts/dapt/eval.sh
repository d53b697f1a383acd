#!/usr/bin/env bash
# DAPT's ImageNet models, on the four variants, on the GPU of that number.
source "$(dirname "$0")/../protocols.sh"
TRAINER=DAPT CFG=vit_b16_ep50
arguments CUDA_VISIBLE_DEVICES "$@"
export CUDA_VISIBLE_DEVICES
variant() { evaluate "$DATASET/$(recipe)/seed$SEED" "$OUTPUT/imagenet/$(recipe)/seed$SEED"; }
for DATASET in $IMAGENET_VARIANTS; do each_seed "$DATASET/$(recipe)" variant; done

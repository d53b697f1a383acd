#!/usr/bin/env bash
# Any trainer, trained on ImageNet and tested on TARGETS: "datasets", "domains" or a list of names.
source "$(dirname "$0")/protocols.sh"
arguments "TRAINER CFG TARGETS" "$@"
RECIPES=${RECIPES:-${TRAINER%_ProTeCt}}
case $TARGETS in
    datasets) TARGETS=$OTHER_DATASETS ;;
    domains) TARGETS=$IMAGENET_VARIANTS ;;
esac
for SEED in $SEEDS; do
    DATASET=imagenet few_shot
    for DATASET in $TARGETS; do from_imagenet; done
done
protect results "$OUTPUT/imagenet/$(recipe)" "$OUTPUT/evaluation/$(recipe)"

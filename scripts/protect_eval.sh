#!/usr/bin/env bash
# RUNS [KEY VALUE ...]: the ImageNet models in RUNS/seed*, on the four variants. Results go beside RUNS.
source "$(dirname "$0")/protocols.sh"
arguments RUNS "$@"
OUTPUT=$(cd "$RUNS" && pwd)_variants
for DATASET in ${VARIANTS:-$IMAGENET_VARIANTS}; do
    for model in "$RUNS"/seed*; do
        # A run's own config, so that its trainer, backbone and leaf texts carry over.
        protect train --root "$DATA" --config-file "$model/config.yaml" --eval-only --model-dir "$model" \
            --output-dir "$OUTPUT/$DATASET/$(basename "$model")" \
            DATASET.NAME "$(sed -n 's/ *NAME: //p' "$REPO/configs/datasets/$DATASET.yaml")" ${SETTINGS[@]+"${SETTINGS[@]}"}
    done
done
protect results "$OUTPUT"

#!/usr/bin/env bash
# KgCoOp at 4 shots, on the eleven datasets or on those in DATASETS. Despite the folders' names, on all classes.
OUTPUT=${OUTPUT:-output_1120_xd}
source "$(dirname "$0")/../protocols.sh"
TRAINER=KgCoOp CFG=vit_b16_ep100_ctxv1 SHOTS=4 W=8.0
arguments "" "$@"
for DATASET in ${DATASETS:-$OTHER_DATASETS imagenet}; do
    for SEED in $SEEDS; do run "$(base_to_new_folder train_base)" DATASET.NUM_SHOTS "$SHOTS"; done
done

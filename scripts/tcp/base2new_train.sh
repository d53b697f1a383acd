#!/usr/bin/env bash
# TCP, base-to-new on the eleven datasets, or on those in DATASETS.
OUTPUT=${OUTPUT:-output_1108_4}
source "$(dirname "$0")/../protocols.sh"
TRAINER=TCP CFG=vit_b16_ep100_ctxv1 W=1.0 # W only names the folders
for DATASET in ${DATASETS:-$OTHER_DATASETS imagenet}; do
    case $DATASET in
        imagenet | sun397) epochs=25 TESTS=$OUTPUT ;;
        *) epochs=50 TESTS=${OUTPUT%/}_eval ;;
    esac
    SETTINGS=(OPTIM.MAX_EPOCH "$epochs" "$@")
    for SEED in $SEEDS; do
        train_base
        test_new_into "$TESTS"
    done
done

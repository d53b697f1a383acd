#!/usr/bin/env bash
# KgCoOp, base-to-new on the datasets other than ImageNet, or on those in DATASETS.
source "$(dirname "$0")/../protocols.sh"
for dataset in ${DATASETS:-$OTHER_DATASETS}; do
    for half in train test; do bash "$REPO/scripts/kgcoop/base2new_$half.sh" "$dataset" 8.0 "$@"; done
done

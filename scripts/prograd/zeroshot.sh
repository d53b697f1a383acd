#!/usr/bin/env bash
# Zero-shot CLIP, as in ProGrad's repository.
exec bash "$(dirname "$0")/../coop/zeroshot.sh" "$@"

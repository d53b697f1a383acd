#!/usr/bin/env bash
# Zero-shot CLIP, under the name that MaPLe's and PromptSRC's repositories give it.
exec bash "$(dirname "$0")/../coop/zeroshot.sh" "$@"

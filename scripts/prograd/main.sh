#!/usr/bin/env bash
# CoOp, few-shot, as in ProGrad's repository.
exec bash "$(dirname "$0")/../coop/main.sh" "$@"

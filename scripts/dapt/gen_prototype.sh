#!/usr/bin/env bash
# Upstream's first step, which says that it is not needed here.
source "$(dirname "$0")/../protocols.sh"
protect train --trainer DAPT TRAINER.DAPT.PROTOTYPE_GEN True

#!/usr/bin/env bash
# ruff on all code; mypy and the direction of imports on the source.
EXTRA=dev source "$(dirname "$0")/setup.sh"
cd "$REPO"
"$PYTHON" -m ruff check .
"$PYTHON" -m ruff format --check .
"$PYTHON" -m mypy
"$PYTHON" -c "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"

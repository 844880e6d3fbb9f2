#!/bin/bash
# Installs this checkout with its pinned dependencies: install.sh ENVIRONMENT EXTRAS
# uv downloads Python 3.12 if the system has none.
set -euo pipefail
environment=$1 extras=$2
if ! command -v uv >/dev/null; then
  export PATH=$environment-uv/bin:$PATH
  command -v uv >/dev/null || python3 -m pip install --quiet --target "$environment-uv" uv==0.13.15
fi
cd "$(dirname "$0")/.."
uv venv --quiet --allow-existing --python 3.12 "$environment"
uv pip install --quiet --python "$environment" --constraints constraints.txt --editable ".[$extras]"

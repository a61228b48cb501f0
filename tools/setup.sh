#!/usr/bin/env bash
# Installs this checkout into .venv, with the extras named in $1, then runs any further arguments there.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=$1
shift
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"
stamp=".venv/installed-$( (cat pyproject.toml setup.py; echo "$PWD $extras") | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
  echo "Installing tfpar and TensorFlow into .venv"
  python -m pip install --quiet "pip>=26"  # an older one backtracks without end among the extras' pins
  python -m pip install --quiet --editable ".${extras:+[$extras]}"
  touch "$stamp"
fi
exec "$@"

#!/usr/bin/env bash
# tools/pip_install.sh VENV ARGUMENT...: pip install, with a line for each step and large download.
# All else goes to VENV/pip.log, whose end is shown if pip fails.
set -uo pipefail
venv=$1
shift

"$venv/bin/python" -m pip install --progress-bar off "$@" 2>&1 | tee "$venv/pip.log" |
    sed -unE -e 's/^ *Downloading ([^ ]*\/)?([^-/ ]+)-.*(\([0-9]{2,}\.[0-9] MB\))$/  Downloading \2 \3/p' \
        -e 's/^Installing collected packages.*/  Unpacking/p' >&2 && exit
echo "pip failed. This is the end of $venv/pip.log:" >&2
grep -v '^ *WARNING' "$venv/pip.log" | tail -n 8 >&2
exit 1

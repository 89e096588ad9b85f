#!/usr/bin/env bash
# Set everything up, including a browser and a broker from apt, and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}

missing=()
for need in chromium:chromium mosquitto:mosquitto strace:strace openssl:openssl cc:gcc; do
    PATH=$PATH:/usr/sbin command -v "${need%:*}" > /dev/null || missing+=("${need#*:}")
done
if ((${#missing[@]})); then
    as_root=(env DEBIAN_FRONTEND=noninteractive)
    ((EUID)) && as_root=(sudo "${as_root[@]}")
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}"
fi

bash tools/setup.sh test
PATH=$(cd "$venv/bin" && pwd):$PATH
if [[ $(uname -sm) == "Linux x86_64" ]]; then
    bash tools/tensorrt_bindings.sh "$venv/tensorrt-bindings"
fi
exec python -m pytest "$@"

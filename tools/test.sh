#!/usr/bin/env bash
# Set everything up, including a browser, a broker and an RTSP server, and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}

missing=()
for need in chromium:chromium mosquitto:mosquitto ffmpeg:ffmpeg strace:strace openssl:openssl cc:gcc; do
    PATH=$PATH:/usr/sbin command -v "${need%:*}" > /dev/null || missing+=("${need#*:}")
done
((${#missing[@]} == 0)) || bash tools/apt_install.sh "${missing[@]}"

bash tools/setup.sh test
venv=$(realpath "$venv")
PATH=$venv/bin:$PATH:$venv/mediamtx/bin
command -v mediamtx > /dev/null || bash tools/conda_install.sh "$venv/mediamtx" mediamtx # Debian has no build of it
if [[ $(uname -sm) == "Linux x86_64" ]]; then
    bash tools/tensorrt_bindings.sh "$venv"
fi
# A file stays on one worker, so the servers and homes that its tests share are made once.
exec python -m pytest --numprocesses 2 --dist loadfile "$@"

#!/usr/bin/env bash
# Install the Debian packages named, with sudo unless this is root. It fails rather than remove another.
set -euo pipefail

as_root=(env DEBIAN_FRONTEND=noninteractive)
((EUID)) && as_root=(sudo "${as_root[@]}")
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -qq --yes --no-install-recommends --no-upgrade --no-remove "$@"

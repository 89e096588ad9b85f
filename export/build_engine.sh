#!/usr/bin/env bash
# Build image.engine from an exported image.onnx with trtexec, on the device that will run it.
# Usage: bash build_engine.sh [FOLDER] [more trtexec options]
set -euo pipefail
cd "${1:-$(dirname "$0")}"
shift || true

trtexec=${TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}
if [[ ! -x $trtexec ]]; then
    echo "trtexec was not found. Install TensorRT, or set TRTEXEC to its path." >&2
    exit 1
fi
shapes=$(python3 -c '
import json, sys
about = json.load(open("model.json"))
if about["precision"] == "int8":
    sys.exit("An INT8 export is for a CPU. Export again with --precision fp16 or fp32.")
print(",".join(name + ":" + "x".join(map(str, shape)) for name, shape in about["inputs"].items()))')

# The graph's own types decide precision, which keeps normalisation in FP32.
"$trtexec" --onnx=image.onnx --saveEngine=image.engine --shapes="$shapes" \
    --stronglyTyped --noTF32 --memPoolSize=workspace:512 "$@"

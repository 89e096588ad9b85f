#!/usr/bin/env bash
# Put TensorRT's real Python bindings, 10.3 and 11, into VENV, so that the tests can check our calls' names.
# Empty libraries stand in for TensorRT itself: the bindings then import, and can do nothing else.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${1:?usage: tensorrt_bindings.sh VENV}

for release in "10.3 tensorrt-cu12-bindings==10.3.0" "11 tensorrt-cu13-bindings==11.*"; do
    target=$venv/tensorrt-bindings/${release%% *}
    [[ -e $target/ready ]] && continue
    bash tools/pip_install.sh "$venv" --no-deps --only-binary :all: --upgrade --target "$target" "${release#* }"
    module=$(echo "$target"/tensorrt_bindings/tensorrt*.so)
    nm --dynamic --undefined-only "$module" | awk '$1 == "U" && $2 !~ /@|^_?Py/ { print "void " $2 "(void) {}" }' > "$target/empty.c"
    for library in $(objdump -p "$module" | awk '$1 == "NEEDED" && $2 ~ /^libnv/ { print $2 }'); do
        cc -shared -fPIC -o "$target/$library" "$target/empty.c"
    done
    touch "$target/ready"
done

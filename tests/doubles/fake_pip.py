"""Stands in for `python -m pip` in the tests of the set-up scripts. It logs its calls and installs only a fake torch.

That torch has the real ones' faults: JetPack 6's needs cuDSS beside it, and CUDA 13.0's warns on an Orin.
Its torchvision loads only beside the same build. LOCAL_TORCH is a lone wheel on disk, which pip prefers if it may.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("platlib"))
TORCH = """
import os, pathlib, warnings
__version__, float16 = {release!r}, "float16"
if "cu126" in __version__ and not (pathlib.Path(__file__).parent / "lib" / "libcudss.so.0").exists():
    raise ImportError("libcudss.so.0: cannot open shared object file")

class cuda:
    is_available = staticmethod(lambda: True)
    get_device_name = staticmethod(lambda: os.environ["GPU"])

class Tensor:
    float = sum = cpu = __matmul__ = lambda self, *others: self
    numpy = lambda self: 64**3

def ones(*shape, dtype, device):
    with open(os.environ["CALLS"], "a") as calls:
        print("compute on", device, file=calls)
    if not os.environ["GPU"] or "+cu" not in __version__:
        raise RuntimeError("CUDA error")
    if "cu130" in __version__ and os.environ["GPU"] == "Orin":
        warnings.warn("Found GPU0 Orin which is of compute capability (CC) 8.7.")
    return Tensor()
"""
TORCHVISION = """
import torch
if torch.__version__ != {release!r}:
    raise RuntimeError("operator torchvision::nms does not exist")
"""
SOURCES = {"torch": TORCH, "torchvision": TORCHVISION}


def uninstall(name):
    for old in (PACKAGES / name, *PACKAGES.glob(f"{name}-*")):
        shutil.rmtree(old, ignore_errors=True)


def install(name, release):
    print(f"  Downloading {name}-{release}-cp311-none-any.whl ({555.1 if name == 'torch' else 8.2} MB)")
    uninstall(name)
    for folder in (f"{name}/lib", f"{name}/test", f"{name}-{release}.dist-info"):
        (PACKAGES / folder).mkdir(parents=True)
    (PACKAGES / name / "__init__.py").write_text(SOURCES[name].format(release=release))
    (PACKAGES / f"{name}-{release}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {release}\n")


def release_on_offer(name, arguments):
    local = os.environ.get("LOCAL_TORCH")
    if name == "torch" and local and f"torch!={local}" not in arguments:
        return local
    if "--index-url" not in arguments:
        return "2.11.0"
    if os.environ.get("INDEX_IS_DOWN"):
        sys.exit(f"No matching distribution found for {name}")
    return "2.11.0+" + arguments[arguments.index("--index-url") + 1].rpartition("/")[2]


def main(arguments):
    with Path(os.environ["CALLS"]).open("a") as calls:
        print("pip", *arguments, file=calls)
    if arguments[0] == "install":
        print("WARNING: Retrying after connection broken\n" * 40, file=sys.stderr)
    for name in SOURCES:
        may_replace = {"--force-reinstall", "--upgrade"} & set(arguments) or not (PACKAGES / name).exists()
        if arguments[0] == "uninstall" and name in arguments:
            uninstall(name)
        elif {name, "--editable"} & set(arguments) and may_replace:
            install(name, release_on_offer(name, arguments))
    if any(argument.startswith("nvidia-cudss-cu12") for argument in arguments):
        (PACKAGES / "nvidia/cu12/lib").mkdir(parents=True, exist_ok=True)
        (PACKAGES / "nvidia/cu12/lib/libcudss.so.0").touch()


main(sys.argv[1:])

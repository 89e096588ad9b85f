"""The install, and each library that computes or decodes.

The set-up ends by running this module, which takes the names of checks, prints what is amiss and fails on a problem.
"""

import io
import pkgutil
import platform
import sys
import warnings
from importlib import metadata
from pathlib import Path
from types import ModuleType

import numpy as np
from packaging.requirements import Requirement

from edge_fsdil import model
from edge_fsdil.cameras.devices import decodes_in_hardware, has_hardware_decoder
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.release import DISTRIBUTION, major_minor, requirements
from edge_fsdil.engines import hardware
from edge_fsdil.engines.libraries import load_library
from edge_fsdil.engines.onnx_runtime import CUDA_PROVIDER
from edge_fsdil.engines.table import ENGINES
from edge_fsdil.measure.doctor.findings import Checks, Findings, examine, ok, problem, warning
from edge_fsdil.pictures.pixels import has_gstreamer, opencv
from edge_fsdil.pictures.video import open_container, video_pixels

_OPENCV_WHEELS = ("opencv-python", "opencv-python-headless", "opencv-contrib-python", "opencv-contrib-python-headless")
_COME_UNDER_OTHER_NAMES = ("onnxruntime", "opencv-python-headless")  # so their own checks import them instead
_CAMERA_CODECS = {"h264": "H.264", "hevc": "H.265", "mjpeg": "MJPEG"}
_REINSTALL_PYAV = "Run `pip install --force-reinstall --only-binary av av`, which brings its own FFmpeg."
_NOT_BUILT_FOR_THIS_GPU = "Found GPU"  # how torch's warning starts


def _installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _run_the_set_up() -> str:
    if hardware.board():
        return "Run tools/setup_jetson.sh, which installs NVIDIA's builds first and keeps pip from replacing them."
    return "Run tools/setup.sh in the checkout, or repeat your `pip install`."


def _install() -> Findings:
    if not _installed(DISTRIBUTION):
        yield warning("This checkout is not installed, so there is no `edge-fsdil` command.", _run_the_set_up())
    if unmet := [f"{need.name}{need.specifier}" for need in map(Requirement, requirements()) if _is_unmet(need)]:
        yield problem(f"Missing or too old: {', '.join(unmet)}.", _run_the_set_up())
    else:
        yield ok("Every dependency is there.")
    if not hardware.board():
        return
    if "tegra" not in platform.release():
        yield warning(
            "pip does not know this kernel for a Jetson's, and installs generic OpenCV and ONNX Runtime.",
            _run_the_set_up(),
        )
    venv = Path(sys.prefix, "pyvenv.cfg")
    if venv.exists() and "include-system-site-packages = true" not in venv.read_text():
        yield warning(
            "This venv hides JetPack's TensorRT and OpenCV.",
            "Make it with the system's Python and --system-site-packages.",
        )


def _is_unmet(need: Requirement) -> bool:
    if need.name in _COME_UNDER_OTHER_NAMES or (need.marker and not need.marker.evaluate({"extra": ""})):
        return False
    found = _installed(need.name)
    return found is None or not need.specifier.contains(found, prereleases=True)


def _reinstall_torch() -> str:
    if hardware.board():
        return _run_the_set_up()
    return "Install torch and torchvision together, from one index, as tools/setup.sh does."


def _torch() -> Findings:
    cure = _reinstall_torch()
    try:
        torch = load_library("torch")
    except EdgeFsdilError as error:
        yield problem(error.cause, cure)
        return
    if not torch.cuda.is_available():
        yield ok(f"{torch.__version__}, on the CPU")
        if hardware.gpu() or hardware.board():
            yield warning("This build of torch cannot use the GPU.", cure)
    elif failure := _gpu_failure(torch):
        yield problem(f"{torch.__version__} sees the GPU, but is not fit to compute on it: {failure}.", cure)
    else:
        yield ok(f"{torch.__version__}, on {torch.cuda.get_device_name()}")


def _torchvision() -> Findings:
    try:
        torch, torchvision = load_library("torch"), load_library("torchvision")
        torchvision.ops.nms(torch.ones(1, 4), torch.ones(1), 0.5)
    except (EdgeFsdilError, RuntimeError) as error:
        pair = " and ".join(f"{name} {_installed(name) or '(missing)'}" for name in ("torch", "torchvision"))
        yield problem(f"{pair} do not work together: {summarize(error)}.", _reinstall_torch())
    else:
        yield ok(torchvision.__version__)


def _backbones() -> Findings:
    """No weights are read, so this needs no network."""
    own = [module.name for module in pkgutil.iter_modules(model.__path__, f"{model.__name__}.")]
    try:
        for name in ("safetensors", "open_clip", *own):
            load_library(name)
    except EdgeFsdilError as error:
        yield problem(error.cause, _run_the_set_up())
    else:
        yield ok(f"Their code loads, with open_clip {_installed('open_clip_torch')}.")


def _gpu_failure(torch: ModuleType) -> str | None:
    """`is_available` is true even for a build that has no code for this GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            ones = torch.ones(64, 64, dtype=torch.float16, device="cuda")
            if (ones @ ones).float().sum().item() != 64**3:
                return "a product of matrices came out wrong"
        except RuntimeError as error:
            return summarize(error)
    return next((summarize(Warning(w.message)) for w in caught if _NOT_BUILT_FOR_THIS_GPU in str(w.message)), None)


def _tensorrt() -> Findings:
    if not (hardware.gpu() or hardware.board()):
        yield ok("Not needed without a GPU.")
        return
    try:
        release = load_library("tensorrt").__version__
        load_library("cuda.bindings.runtime")
    except EdgeFsdilError as error:  # there are still slower engines
        yield warning(error.cause, error.next_step)
        return
    if major_minor(release) < (10, 3):
        yield problem(f"{release} is older than 10.3.", "Upgrade TensorRT; on a Jetson, flash JetPack 6.1 or later.")
    else:
        yield ok(f"{release}. Some releases compute wrongly in silence, so each engine is compared with PyTorch.")


def _openvino() -> Findings:
    if ENGINES["openvino"].precisions:
        yield ok(f"{load_library('openvino').__version__}; its telemetry is off")


def _onnxruntime() -> Findings:
    runtime = load_library("onnxruntime")
    on_gpu = CUDA_PROVIDER in runtime.get_available_providers()
    yield ok(f"{runtime.__version__}, {'with' if on_gpu else 'without'} CUDA; its telemetry is off")
    if hardware.gpu():
        return
    if hardware.cpu_has_dot_products():
        yield ok("INT8 uses this CPU's 8-bit dot products.")
    elif hardware.cpu_has_int8():
        yield ok("This CPU has AVX2 but no VNNI, so INT8 uses 7-bit weights, whose products cannot saturate.")
    else:
        yield warning(
            "This CPU has neither AVX2 nor 8-bit dot products, so `auto` stays with FP32.",
            "For more speed, start classifiers with a smaller --backbone or --image-size.",
        )


def _opencv() -> Findings:
    cv2, wheels = opencv(), [wheel for wheel in _OPENCV_WHEELS if _installed(wheel)]
    yield ok(f"{cv2.__version__}, {'with' if has_gstreamer() else 'without'} GStreamer")
    if hardware.board() and not has_gstreamer():
        yield problem(
            f"{cv2.__file__} hides JetPack's OpenCV, so CSI cameras cannot open.",
            f"Run `pip uninstall {' '.join(wheels or _OPENCV_WHEELS[:2])}`.",
        )
    elif len(wheels) > 1:
        yield warning(f"{' and '.join(wheels)} overwrite each other's files.", "Uninstall them all, then install one.")


def _pyav() -> Findings:
    try:
        av = load_library("av")
        _decode_a_video(av)
    except Exception as error:  # a release that changed its interface fails in any way
        yield problem(f"Network cameras and videos cannot be decoded: {summarize(error)}.", _REINSTALL_PYAV)
        return
    decoder = "the board's decoder" if decodes_in_hardware() else "the CPU"
    yield ok(f"{av.__version__}, with FFmpeg {av.ffmpeg_version_info}; RTSP is decoded on {decoder}")
    if has_hardware_decoder() and not decodes_in_hardware():
        yield warning(
            "The board's decoder needs OpenCV 4.7 or later, with GStreamer.",
            "Take JetPack's instead of Ubuntu's: `sudo apt remove python3-opencv && sudo apt install nvidia-opencv`.",
        )
    if lacking := [name for codec, name in _CAMERA_CODECS.items() if codec not in av.codecs_available]:
        yield warning(f"This FFmpeg cannot decode {' or '.join(lacking)}.", _REINSTALL_PYAV)


def _decode_a_video(av: ModuleType) -> None:
    """One frame, made in memory, and read as a camera's is."""
    file, orange = io.BytesIO(), np.full((64, 64, 3), (240, 120, 20), np.uint8)
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("mpeg4", 25)
        stream.codec_context.width = stream.codec_context.height = len(orange)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(orange, format="rgb24")), *stream.encode(None)])
    with open_container(io.BytesIO(file.getvalue())) as recording:
        if not np.allclose(video_pixels(next(recording.decode(video=0))).array(), orange, atol=16):
            raise ValueError("its colours come out wrong")


LIBRARY_CHECKS: Checks = {
    "install": _install,
    "torch": _torch,
    "torchvision": _torchvision,
    "backbones": _backbones,
    "tensorrt": _tensorrt,
    "openvino": _openvino,
    "onnxruntime": _onnxruntime,
    "opencv": _opencv,
    "pyav": _pyav,
}


def main(names: list[str]) -> int:
    findings = list(examine({name: check for name, check in LIBRARY_CHECKS.items() if name in names or not names}))
    for finding in findings:
        if finding.level != "ok":
            print(finding, file=sys.stderr)
    return int(any(finding.level == "problem" for finding in findings))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

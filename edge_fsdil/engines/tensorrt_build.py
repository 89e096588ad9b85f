"""From an ONNX graph to a TensorRT engine, for TensorRT 10.3 through 11."""

from pathlib import Path
from typing import Any

import onnx

from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.files import write_atomically
from edge_fsdil.core.limits import MAX_CLASSES, MAX_CORRECTIONS, MAX_PROMPT_SLOTS
from edge_fsdil.engines.interface import Recipe
from edge_fsdil.engines.libraries import load_library
from edge_fsdil.engines.onnx_files import remove_graphs, write_graphs
from edge_fsdil.engines.tensorrt_runtime import refusal, shared_logger
from edge_fsdil.model.inputs import PROMPT_LENGTH
from edge_fsdil.model.tower import Weights

_STRONG_TYPING_SINCE = (10, 12)
_MOST_ROWS, _MOST_DOMAINS = 8192, 64  # a head has a row for each class in each domain

Range = tuple[int, int, int]  # least, usual, most


def is_strongly_typed(trt: Any) -> bool:
    """Then the graph's own types decide precision. Earlier releases take an FP32 graph and a flag."""
    version = tuple(int(part) for part in trt.__version__.split(".")[:2])
    return version >= _STRONG_TYPING_SINCE or not hasattr(trt.BuilderFlag, "FP16")


def build_engines(recipe: Recipe, weights: Weights, folder: Path) -> None:
    trt = load_library("tensorrt")
    for graph in write_graphs(recipe, weights, folder, None if is_strongly_typed(trt) else "fp32"):
        build_engine(trt, recipe, graph, folder.parent / f"timings-{trt.__version__}.cache")
    remove_graphs(folder)


def build_engine(trt: Any, recipe: Recipe, graph: Path, timing_cache: Path) -> None:
    """Write the engine beside the graph."""
    logger = shared_logger(trt)
    builder = trt.Builder(logger)
    strong = is_strongly_typed(trt)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED) if strong else 0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(graph)):
        reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise EdgeFsdilError(f"TensorRT cannot parse {graph.name}: {reasons}.", "Use TensorRT 10.3 or later.")

    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, recipe.config.workspace_mb << 20)
    config.clear_flag(trt.BuilderFlag.TF32)
    if recipe.choice.precision == "fp16" and not strong:
        config.set_flag(trt.BuilderFlag.FP16)
        config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
        _keep_in_fp32(trt, network)
    profile = builder.create_optimization_profile()
    for name, shapes in input_shapes(recipe, graph).items():
        profile.set_shape(name, *shapes)
    config.add_optimization_profile(profile)

    timings = config.create_timing_cache(timing_cache.read_bytes() if timing_cache.exists() else b"")
    if timings is None or not config.set_timing_cache(timings, ignore_mismatch=False):
        timings = config.create_timing_cache(b"")  # damaged, or from another device
        config.set_timing_cache(timings, ignore_mismatch=False)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise refusal(
            f"build {graph.name}",
            "If that names memory, close other programs, or change workspace_mb or image_chunk with --device-config.",
        )
    graph.with_suffix(".engine").write_bytes(bytes(engine))
    write_atomically(timing_cache, bytes(config.get_timing_cache().serialize()))


def input_shapes(recipe: Recipe, graph: Path) -> dict[str, tuple[list[int], ...]]:
    """The least, usual and largest shape of each input that varies."""
    ranges = _ranges(recipe, is_text=graph.name.startswith("text"))
    shapes = {}
    for entry in onnx.load(graph, load_external_data=False).graph.input:
        dims = entry.type.tensor_type.shape.dim
        if any(dim.dim_param for dim in dims):
            shapes[entry.name] = tuple(
                [ranges[dim.dim_param][which] if dim.dim_param else dim.dim_value for dim in dims] for which in range(3)
            )
    return shapes


def _ranges(recipe: Recipe, is_text: bool) -> dict[str, Range]:
    def shifted(extent: Range, by: int) -> Range:
        return extent[0] + by, extent[1] + by, extent[2] + by

    chunk, most_tokens = recipe.batch_size, recipe.config.text_chunk_tokens
    tokens, slots = (2, 32, most_tokens), (1, PROMPT_LENGTH, MAX_PROMPT_SLOTS)
    return {
        "batch": (1, min(4, chunk) if recipe.has_gradients else 1, chunk),
        "losses": (1, 2, 2),
        "slots": slots,
        "tokens": tokens,
        "texts": (1, 10, most_tokens),
        "classes": (1, 3, MAX_CLASSES),
        "domains": (1, 2, _MOST_DOMAINS),
        "rows": (1, 6, _MOST_ROWS),
        "means": (1, 6, _MOST_ROWS),
        "points": (1, 1, MAX_CORRECTIONS),
        "sequence": shifted(tokens, PROMPT_LENGTH) if is_text else shifted(slots, recipe.backbone.image_tokens),
    }


def _keep_in_fp32(trt: Any, network: Any) -> None:
    """Normalisation and the residual stream overflow in FP16, and the head needs its digits. Names mark them."""
    kinds = "NORMALIZATION", "ELEMENTWISE", "REDUCE", "UNARY", "MATRIX_MULTIPLY", "SELECT"
    arithmetic = {getattr(trt.LayerType, kind) for kind in kinds}
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.name.startswith("full_") and layer.type in arithmetic and layer.get_output(0).dtype == trt.float32:
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)

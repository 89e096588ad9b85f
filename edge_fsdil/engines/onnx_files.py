"""A recipe's graphs as ONNX files in a folder. Those of one tower share a file of weights."""

from pathlib import Path

from edge_fsdil.engines import hardware
from edge_fsdil.engines.interface import ANSWERS, FEATURES, PATCHES, Recipe, outputs_of
from edge_fsdil.head.head import INPUTS, fixed_sizes
from edge_fsdil.model.calibration import in_8_bits
from edge_fsdil.model.graph import Dims, Graph, WeightFile
from edge_fsdil.model.readout import CLASSIFYING, Blocks, blocks_of, patch_channels, read_out, spans_of, tower_of
from edge_fsdil.model.tower import Weights, tower_weights
from edge_fsdil.model.tower_graphs import ForwardGraph, GradientGraph


def write_graphs(recipe: Recipe, weights: Weights, folder: Path, precision: str | None = None) -> list[Path]:
    """In the recipe's precision, unless another is given."""
    backbone, precision, graphs = recipe.backbone, precision or recipe.choice.precision, dict[str, Graph]()
    for tower in dict.fromkeys(map(tower_of, recipe.graphs)):
        own, weight_file = tower_weights(backbone, weights, tower), WeightFile(folder / f"{tower}.weights")
        arrays = {name: tensor.numpy() for name, tensor in own.items()}
        if precision == "int8" and tower == "image":
            may_saturate = recipe.purpose == "export" or not hardware.cpu_has_dot_products()  # its CPU is unknown
            arrays = in_8_bits(backbone, own, may_saturate)
        for name in (name for name in recipe.graphs if tower_of(name) == tower):
            graph = graphs[name] = Graph(weight_file, precision == "fp16")
            forward = ForwardGraph(graph, backbone, name, arrays)
            if name in CLASSIFYING:
                _write_head(forward, blocks_of(backbone.architecture, name))
                continue
            assert forward.embedding
            graph.output("embedding", forward.embedding, forward.embedding_dims)
            if recipe.has_gradients:
                graphs[f"{name}_gradients"] = GradientGraph(Graph(weight_file, precision == "fp16"), forward).graph
    return [graph.save(folder / f"{name}.onnx") for name, graph in graphs.items()]


def remove_graphs(folder: Path) -> None:
    """Once an engine has been made of them."""
    for source in [*folder.glob("*.onnx"), *folder.glob("*.weights")]:
        source.unlink()


def _write_head(forward: ForwardGraph, blocks: Blocks) -> None:
    graph, backbone = forward.graph, forward.backbone
    sizes = fixed_sizes(spans_of(blocks), patch_channels(forward.shape.width))
    given = {key: graph.input(key, "full", [sizes.get(axis, axis) for axis in axes]) for key, axes in INPUTS.items()}
    dims: dict[str, Dims] = {
        ANSWERS: ("batch", "answer"),
        FEATURES: ("batch", sizes["features"]),
        PATCHES: ("batch", backbone.image_tokens - 1, sizes["channels"]),
    }
    read = read_out(graph, backbone, blocks, forward.tapped, forward.embedding)
    for key, value in outputs_of(graph, blocks, given, read).items():
        graph.output(key, value, dims[key])

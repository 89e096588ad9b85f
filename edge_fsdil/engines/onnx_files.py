"""A recipe's graphs as ONNX files in a folder. Those of one tower share a file of weights."""

from pathlib import Path

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.engines import hardware
from edge_fsdil.engines.classifying import ANSWERS, FEATURES, PATCHES, outputs_of
from edge_fsdil.engines.interface import Recipe, tower_of
from edge_fsdil.head.head import INPUTS, fixed_sizes
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.forward_graph import ForwardGraph
from edge_fsdil.model.gradient_graph import GradientGraph
from edge_fsdil.model.graph import Dims, Graph, WeightFile
from edge_fsdil.model.int8_graph import Int8Graph, UnsaturatedInt8Graph, evened_out
from edge_fsdil.model.readout import CLASSIFYING, PROMPTED, blocks_of, patch_channels, spans_of, tap_depths
from edge_fsdil.model.tower import Weights, tower_shape, tower_weights


def write_graphs(recipe: Recipe, weights: Weights, folder: Path, precision: str | None = None) -> list[Path]:
    """In the recipe's precision, unless another is given."""
    backbone, precision, graphs = recipe.backbone, precision or recipe.choice.precision, dict[str, Graph]()
    for tower in dict.fromkeys(map(tower_of, recipe.graphs)):
        own, writer = tower_weights(backbone, weights, tower), ForwardGraph
        if precision == "int8" and tower == "image":
            may_saturate = recipe.purpose == "export" or not hardware.cpu_has_dot_products()  # its CPU is unknown
            own, writer = evened_out(backbone, own), UnsaturatedInt8Graph if may_saturate else Int8Graph
        arrays, shape = {name: tensor.numpy() for name, tensor in own.items()}, tower_shape(backbone, tower)
        weight_file = WeightFile(folder / f"{tower}.weights")
        for name in (name for name in recipe.graphs if tower_of(name) == tower):
            graph = graphs[name] = Graph(weight_file, precision == "fp16")
            if name in CLASSIFYING:
                _write_classifying(writer, graph, backbone, arrays, name)
                continue
            forward = writer(graph, backbone, shape, arrays, shape.layers)
            assert forward.embedding
            graph.output("embedding", forward.embedding, forward.embedding_dims)
            if recipe.has_gradients:
                graphs[f"{name}_gradients"] = GradientGraph(Graph(weight_file, precision == "fp16"), forward).graph
    return [graph.save(folder / f"{name}.onnx") for name, graph in graphs.items()]


def remove_graphs(folder: Path) -> None:
    """Once an engine has been made of them."""
    for source in [*folder.glob("*.onnx"), *folder.glob("*.weights")]:
        source.unlink()


def _write_classifying(writer: type[ForwardGraph], graph: Graph, backbone: Backbone, arrays: Arrays, name: str) -> None:
    shape, blocks = backbone.architecture.image, blocks_of(backbone.architecture, name)
    tower = writer(graph, backbone, shape, arrays, blocks[-1].depth, tap_depths(shape.layers), name == PROMPTED)
    sizes = fixed_sizes(spans_of(blocks), patch_channels(shape.width))
    given = {key: graph.input(key, "full", [sizes.get(axis, axis) for axis in axes]) for key, axes in INPUTS.items()}
    dims: dict[str, Dims] = {
        ANSWERS: ("batch", "answer"),
        FEATURES: ("batch", sizes["features"]),
        PATCHES: ("batch", backbone.image_tokens - 1, sizes["channels"]),
    }
    for key, value in outputs_of(graph, backbone, name, given, tower.tapped, tower.embedding).items():
        graph.output(key, value, dims[key])

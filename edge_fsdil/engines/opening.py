"""A built recipe as running engines."""

from pathlib import Path

from edge_fsdil.engines.interface import Engine, Recipe


def open_towers(recipe: Recipe, folder: Path) -> dict[str, Engine]:
    if recipe.choice.engine == "onnxruntime":
        from edge_fsdil.engines.onnx_runtime import OnnxRuntimeEngine

        return {tower: OnnxRuntimeEngine(recipe, folder, tower) for tower in recipe.towers}
    if recipe.choice.engine == "tensorrt":
        from edge_fsdil.engines.tensorrt_runtime import TensorRtEngine

        return {tower: TensorRtEngine(recipe, folder, tower) for tower in recipe.towers}
    from edge_fsdil.engines.pytorch import open_torch_engine
    from edge_fsdil.model.backbones import load_weights

    weights = load_weights(recipe.backbone)
    return {tower: open_torch_engine(recipe, weights, tower) for tower in recipe.towers}

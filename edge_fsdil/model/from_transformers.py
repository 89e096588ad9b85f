"""DINOv2 and ImageNet ViT checkpoints, in Hugging Face's layout, under our weight names."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from edge_fsdil.core.backbone import Activation, Architecture, ImageTowerShape
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.model.tower import Weights

LOGIT_SCALE = 30.0  # these towers bring none of their own

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
_RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.cls_token": "class_token",
    r"^embeddings\.position_embeddings": "positions",
    r"^embeddings\.patch_embeddings\.projection": "patch",
    r"^layernorm\.": "final_norm.",
    r"^encoder\.layer\.": "",
    r"attention\.attention\.": "",
    r"attention\.output\.dense": "out",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"intermediate\.dense|mlp\.fc1|mlp\.weights_in": "fc1",
    r"output\.dense|mlp\.fc2|mlp\.weights_out": "fc2",
    r"layer_scale1\.lambda1": "out.scale",
    r"layer_scale2\.lambda1": "fc2.scale",
}
_UNUSED = ("classifier.", "pooler.", "embeddings.mask_token")


def load(name: str) -> tuple[Architecture, Weights]:
    """`name` is a Hugging Face repository, or a folder that holds the same three files."""

    def file(filename: str) -> Path:
        return Path(name, filename) if Path(name).is_absolute() else Path(hf_hub_download(name, filename))

    config = json.loads(file("config.json").read_bytes())
    if config.get("model_type") not in ("vit", "dinov2"):
        raise EdgeFsdilError(
            f"{name} is a {config.get('model_type')!r} model, not a DINOv2 or an ImageNet ViT.",
            "Use one like facebook/dinov2-small or google/vit-base-patch16-224; for CLIP, write hf-hub:ORG/REPO.",
        )
    image = _image_shape(config, json.loads(file("preprocessor_config.json").read_bytes()))
    weights = {}
    for key, tensor in load_file(file("model.safetensors")).items():
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
        if not key.startswith(_UNUSED):
            weights[f"image.{key}"] = tensor
    weights["image.class_token"] = weights["image.class_token"][0, 0]
    weights["image.positions"] = weights["image.positions"][0]
    return Architecture(image, None, image.width, LOGIT_SCALE), weights


def _image_shape(config: dict[str, Any], preprocess: dict[str, Any]) -> ImageTowerShape:
    # DINOv2's config names the size of its last training phase, 518; its preprocessor, the usual one.
    crop = preprocess.get("crop_size") or config["image_size"]
    return ImageTowerShape(
        width=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        activation="swiglu" if config.get("use_swiglu_ffn") else _ACTIVATIONS[config["hidden_act"]],
        norm_eps=config["layer_norm_eps"],
        patch_size=config["patch_size"],
        native_size=crop["height"] if isinstance(crop, dict) else crop,
        pooling="class",
        antialias_positions=False,
        mean=tuple(preprocess["image_mean"]),
        std=tuple(preprocess["image_std"]),
    )

"""Publishers' checkpoints under our weight names: OpenAI's CLIP, and DINOv2 and ImageNet ViTs in Hugging Face's layout.

These need neither open_clip nor torchvision, whose import takes longer than a lesson.
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from huggingface_hub import constants, hf_hub_download
from torch import Tensor

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.paths import downloads_path
from edge_fsdil.model.backbone import Activation, Architecture, ImageTowerShape, TextTowerShape

OPENAI_PATCH_SIZES = {"ViT-B-16-quickgelu/openai": 16, "ViT-B-32-quickgelu/openai": 32}
_LOGIT_SCALE = 30.0  # for towers that bring none of their own

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
_FROM_TRANSFORMERS = {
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
    r"^": "image.",
}
_FROM_OPEN_CLIP = {
    r"^(?!visual\.|text\.)": "text.",
    r"^visual\.": "image.",
    r"transformer\.resblocks\.": "",
    r"class_embedding": "class_token",
    r"positional_embedding": "positions",
    r"token_embedding\.weight": "vocabulary",
    r"conv1": "patch",
    r"ln_pre": "pre_norm",
    r"ln_post|ln_final": "final_norm",
    r"\.(proj|text_projection)\b": ".projection",
    r"ln_(\d)": r"norm\1",
    r"attn\.out_proj": "out",
    r"mlp\.c_fc": "fc1",
    r"mlp\.c_proj": "fc2",
    r"ls_1\.gamma": "out.scale",
    r"ls_2\.gamma": "fc2.scale",
}
_UNUSED = ("image.classifier.", "image.pooler.", "image.embeddings.mask_token", "text.logit_")


def cache_for(repository: str) -> str | None:
    """Where its files go: the hub's own cache if they are there already, or else a folder that is emptied after."""
    is_there = Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")[:2]])).exists()
    return None if is_there else str(downloads_path())


def openai_clip_file(name: str, keep: bool = False) -> str:
    repository = f"timm/vit_base_patch{OPENAI_PATCH_SIZES[name]}_clip_224.openai"
    return hf_hub_download(repository, "open_clip_model.safetensors", cache_dir=None if keep else cache_for(repository))


def read_openai_clip(name: str) -> tuple[Architecture, Arrays]:
    patch, path = OPENAI_PATCH_SIZES[name], openai_clip_file(name)
    mean, std = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
    image = ImageTowerShape(768, 12, 12, "quick_gelu", 1e-5, patch, 224, "class", True, mean, std)
    text = TextTowerShape(512, 12, 8, "quick_gelu", 1e-5, 77, (49406, 320, 1125, 539, 320), 49407, None)
    return Architecture(image, text, 512, 100.0), open_clip_weights(safetensors.torch.load_file(path))


def open_clip_weights(state: dict[str, Tensor]) -> Arrays:
    weights: Arrays = {}
    for name, array in _renamed(state, _FROM_OPEN_CLIP).items():
        block, is_joined, part = name.partition("attn.in_proj_")
        if is_joined:
            for linear, third in zip(("query", "key", "value"), np.split(array, 3), strict=True):
                weights[f"{block}{linear}.{part}"] = third
        elif name.endswith(".projection"):  # a bare matrix, which multiplies from the right
            weights[f"{name}.weight"] = np.ascontiguousarray(array.T)
        else:
            weights[name] = array
    return weights


def read_transformer(name: str) -> tuple[Architecture, Arrays]:
    """`name` is a Hugging Face repository, or a folder that holds the same three files."""

    def file(filename: str) -> Path:
        if Path(name).is_absolute():
            return Path(name, filename)
        return Path(hf_hub_download(name, filename, cache_dir=cache_for(name)))

    config = json.loads(file("config.json").read_bytes())
    if config.get("model_type") not in ("vit", "dinov2"):
        raise EdgeFsdilError(
            f"{name} is a {config.get('model_type')!r} model, not a DINOv2 or an ImageNet ViT.",
            "Use one like facebook/dinov2-small or google/vit-base-patch16-224; for CLIP, write hf-hub:ORG/REPO.",
        )
    image = _image_shape(config, json.loads(file("preprocessor_config.json").read_bytes()))
    weights = _renamed(safetensors.torch.load_file(file("model.safetensors")), _FROM_TRANSFORMERS)
    weights["image.class_token"] = weights["image.class_token"][0, 0]
    weights["image.positions"] = weights["image.positions"][0]
    return Architecture(image, None, image.width, _LOGIT_SCALE), weights


def _renamed(state: dict[str, Tensor], renames: dict[str, str]) -> Arrays:
    weights = {}
    for name, tensor in state.items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith(_UNUSED):
            weights[name] = tensor.float().contiguous().numpy()
    return weights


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

"""Any other plain ViT that open_clip knows, read through open_clip and compared with it."""

import logging
from typing import Any

import open_clip
import torch
from open_clip.tokenizer import SimpleTokenizer
from open_clip.transformer import VisionTransformer

from edge_fsdil.core.arrays import Arrays
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.model.backbone import SMALL_BACKBONE, Architecture, Backbone, ImageTowerShape, TextTowerShape
from edge_fsdil.model.checkpoints import cache_for, open_clip_weights
from edge_fsdil.model.inputs import PROMPT_LENGTH, Prompts, pack_texts, prompt_inputs
from edge_fsdil.model.tokenizer import TEXT_PREFIX
from edge_fsdil.model.tower import Weights, make_tower, tensors

_SCHEMES = ("hf-hub:", "local-dir:")

log = logging.getLogger(__name__)


def is_open_clip_name(name: str) -> bool:
    return name.startswith(_SCHEMES) or name.partition("/")[0] in open_clip.list_models()


def read_open_clip(name: str) -> tuple[Architecture, Arrays]:
    model_name, tag = (name, None) if name.startswith(_SCHEMES) else _architecture_and_tag(name)
    repository = open_clip.get_pretrained_cfg(model_name, tag).get("hf_hub", "") if tag else name.partition(":")[2]
    model = open_clip.create_model(model_name, tag, require_pretrained=True, cache_dir=cache_for(repository)).eval()
    architecture = _architecture(model, model_name)
    towers = ("image.", "text.") if architecture.text else "image."
    weights = {key: array for key, array in open_clip_weights(model.state_dict()).items() if key.startswith(towers)}
    backbone = Backbone(name, "", architecture, architecture.image.native_size)
    _require_same_features(model, backbone, {key: torch.from_numpy(array) for key, array in weights.items()})
    return architecture, weights


def _architecture_and_tag(name: str) -> tuple[str, str]:
    model_name, _, tag = name.partition("/")
    tags = open_clip.list_pretrained_tags_by_model(model_name)
    if tag not in tags:
        raise EdgeFsdilError(
            f"open_clip has no weights called {name!r}.",
            f"Write NAME/TAG; the tags of {model_name} are: {', '.join(tags) or 'none'}.",
        )
    # open_clip only warns about the wrong activation, and then computes wrong features.
    if open_clip.get_pretrained_cfg(model_name, tag).get("quick_gelu") and "quickgelu" not in model_name:
        raise EdgeFsdilError(f"{name} was trained with QuickGELU.", f"Use --backbone {model_name}-quickgelu/{tag}.")
    return model_name, tag


def _architecture(model: Any, model_name: str) -> Architecture:
    visual = model.visual
    if not isinstance(visual, VisionTransformer) or visual.attn_pool is not None:
        raise EdgeFsdilError(
            f"The image tower of {model_name} is not a plain ViT, so it has no place for prompts.",
            "Choose one of open_clip's own ViTs, such as ViT-B-32/laion2b_s34b_b79k, or facebook/dinov2-small.",
        )
    preprocess = open_clip.get_model_preprocess_cfg(model)
    image = ImageTowerShape(
        **_shape(visual.transformer),
        patch_size=visual.patch_size[0],
        native_size=visual.image_size[0],
        pooling="mean" if visual.pool_type == "avg" else "class",
        antialias_positions=True,
        mean=tuple(preprocess["mean"]),
        std=tuple(preprocess["std"]),
    )
    tower = getattr(model, "text", model)
    text = _text_shape(tower, model_name)
    if text is None:
        log.warning("The text tower of %s is not CLIP's kind, so only its image tower is used.", model_name)
    # Rounded, because the exponential's last digit varies between processors and would change the hash.
    logit_scale = round(model.logit_scale.detach().exp().item(), 2)
    return Architecture(image, text, visual.output_dim, logit_scale)


def _text_shape(tower: Any, model_name: str) -> TextTowerShape | None:
    if getattr(tower, "attn_mask", None) is None or getattr(tower, "cls_emb", None) is not None:
        return None
    tokenizer = open_clip.get_tokenizer(model_name)
    empty, prefixed = tokenizer(["", TEXT_PREFIX]).tolist()
    if prefixed[1 + PROMPT_LENGTH] != empty[1]:
        return None
    return TextTowerShape(
        **_shape(tower.transformer),
        context_length=len(tower.positional_embedding),
        prefix_tokens=tuple(prefixed[: 1 + PROMPT_LENGTH]),
        end_token=empty[1],
        tokenizer=None if isinstance(tokenizer, SimpleTokenizer) else model_name,
    )


def _shape(transformer: Any) -> dict[str, Any]:
    block = transformer.resblocks[0]
    activation = "quick_gelu"
    if isinstance(block.mlp.gelu, torch.nn.GELU):
        activation = "gelu_tanh" if block.mlp.gelu.approximate == "tanh" else "gelu"
    return {
        "width": transformer.width,
        "layers": len(transformer.resblocks),
        "heads": block.attn.num_heads,
        "activation": activation,
        "norm_eps": block.ln_1.eps,
    }


@torch.no_grad()
def _require_same_features(model: Any, backbone: Backbone, weights: Weights) -> None:
    """open_clip has more options than our tower; rather than list them, refuse a model whose output we miss."""
    image, text = backbone.architecture.image, backbone.architecture.text
    size = backbone.image_size
    pixels = torch.randint(256, (1, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    scaled = ((pixels / 255 - torch.tensor(image.mean)) / torch.tensor(image.std)).permute(0, 3, 1, 2)
    inputs = {"image": pixels.numpy(), **prompt_inputs(Prompts.none(image).tokens, image.layers, 1)}
    cases = [("image", inputs, model.encode_image(scaled))]
    if text is not None:
        tokens = [*text.prefix_tokens, text.end_token]
        context = weights["text.vocabulary"][list(text.prefix_tokens[1:])].numpy()
        inputs = pack_texts(text, [[text.end_token]]) | prompt_inputs(context[None], text.layers, 1)
        padded = torch.tensor([tokens + [0] * (text.context_length - len(tokens))])
        cases.append(("text", inputs, model.encode_text(padded)))
    for tower, arrays, theirs in cases:
        ours = make_tower(backbone, weights, tower)(tensors(arrays))
        if not torch.cosine_similarity(ours, theirs).item() >= 0.9999:
            raise EdgeFsdilError(
                f"The {tower} tower of {backbone.name} has parts that edge-fsdil's tower lacks.",
                f"Choose a plain ViT, such as ViT-B-32/laion2b_s34b_b79k or {SMALL_BACKBONE}.",
            )

"""open_clip's checkpoints under our weight names."""

import logging
from typing import Any

import open_clip
import torch
from open_clip.tokenizer import SimpleTokenizer
from open_clip.transformer import VisionTransformer

from edge_fsdil.core.backbone import Activation, Architecture, ImageTowerShape, TextTowerShape
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.core.prompts import PROMPT_LENGTH
from edge_fsdil.model.tower import Weights

TEXT_PREFIX = "a photo of a"
_SCHEMES = ("hf-hub:", "local-dir:")
_BLOCK_PARTS = {"ln_1": "norm1", "ln_2": "norm2", "attn.out_proj": "out", "mlp.c_fc": "fc1", "mlp.c_proj": "fc2"}

log = logging.getLogger(__name__)


def is_open_clip_name(name: str) -> bool:
    return name.startswith(_SCHEMES) or name.partition("/")[0] in open_clip.list_models()


def create_model(name: str) -> tuple[Any, str]:
    """The pretrained model, and open_clip's name for its architecture."""
    model_name, tag = (name, None) if name.startswith(_SCHEMES) else _architecture_and_tag(name)
    return open_clip.create_model(model_name, tag, require_pretrained=True).eval(), model_name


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


def convert(model: Any, model_name: str) -> tuple[Architecture, Weights]:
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
    weights = _tower_weights("image", visual.transformer, visual.ln_post, visual.proj)
    weights["image.patch.weight"] = visual.conv1.weight
    weights["image.class_token"] = visual.class_embedding
    weights["image.positions"] = visual.positional_embedding
    weights |= {f"image.pre_norm.{part}": tensor for part, tensor in visual.ln_pre.state_dict().items()}

    tower = getattr(model, "text", model)
    text = _text_shape(tower, model_name)
    if text is None:
        log.warning("The text tower of %s is not CLIP's kind, so only its image tower is used.", model_name)
    else:
        weights |= _tower_weights("text", tower.transformer, tower.ln_final, tower.text_projection)
        weights["text.vocabulary"] = tower.token_embedding.weight
        weights["text.positions"] = tower.positional_embedding
    # Rounded, because the exponential's last digit varies between processors and would change the hash.
    logit_scale = round(model.logit_scale.detach().exp().item(), 2)
    return Architecture(image, text, visual.output_dim, logit_scale), weights


def tokenize(tower: TextTowerShape, texts: list[str]) -> list[list[int]]:
    """Each text's tokens after the prefix, through the end token, and never cut short."""
    tokenizer = SimpleTokenizer() if tower.tokenizer is None else open_clip.get_tokenizer(tower.tokenizer)
    rows = tokenizer(texts, context_length=tower.context_length + 1).tolist()
    return [row[len(tower.prefix_tokens) : row.index(tower.end_token) + 1] for row in rows]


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
    activation: Activation = "quick_gelu"
    if isinstance(block.mlp.gelu, torch.nn.GELU):
        activation = "gelu_tanh" if block.mlp.gelu.approximate == "tanh" else "gelu"
    return {
        "width": transformer.width,
        "layers": len(transformer.resblocks),
        "heads": block.attn.num_heads,
        "activation": activation,
        "norm_eps": block.ln_1.eps,
    }


def _tower_weights(tower: str, transformer: Any, final_norm: Any, projection: Any) -> Weights:
    weights = {f"final_norm.{part}": tensor for part, tensor in final_norm.state_dict().items()}
    if isinstance(projection, torch.nn.Linear):
        weights |= {f"projection.{part}": tensor for part, tensor in projection.state_dict().items()}
    elif projection is not None:
        weights["projection.weight"] = projection.T
    for index, block in enumerate(transformer.resblocks):
        theirs = block.state_dict()
        for part in ("weight", "bias"):
            weights |= {f"{index}.{ours}.{part}": theirs[f"{name}.{part}"] for name, ours in _BLOCK_PARTS.items()}
            thirds = zip(("query", "key", "value"), theirs[f"attn.in_proj_{part}"].chunk(3), strict=True)
            weights |= {f"{index}.{ours}.{part}": third for ours, third in thirds}
        if "ls_1.gamma" in theirs:
            weights |= {f"{index}.out.scale": theirs["ls_1.gamma"], f"{index}.fc2.scale": theirs["ls_2.gamma"]}
    return {f"{tower}.{name}": tensor for name, tensor in weights.items()}

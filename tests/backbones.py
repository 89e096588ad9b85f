"""Tiny towers with random weights, saved as their publishers save real ones."""

import json

import torch
from safetensors.torch import save_file

SIZE = 32
MEAN, STD = [0.48, 0.45, 0.4], [0.27, 0.26, 0.28]


def _randomize(model):
    """Also the biases and gains, whose usual zeros and ones would hide a mix-up."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.data += 0.05 * noise
        elif "logit" not in name:
            is_table = any(word in name for word in ("token", "position"))
            parameter.data = noise * (0.1 if is_table else parameter[0].numel() ** -0.5)
    return model.eval()


def transformer(kind, **changes):
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": SIZE, "patch_size": 8}
    if kind == "vit":
        return _randomize(transformers.ViTModel(transformers.ViTConfig(**shape, intermediate_size=64, **changes)))
    return _randomize(transformers.Dinov2Model(transformers.Dinov2Config(**shape | changes)))


def save_transformer(folder, kind, **changes):
    transformer(kind, **changes).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return folder


def save_clip(folder, **vision):
    import open_clip

    config = {
        "embed_dim": 24,
        "quick_gelu": not vision,
        "vision_cfg": {"image_size": SIZE, "patch_size": 8, "width": 32, "head_width": 16, "layers": 3, **vision},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 3},
    }
    torch.manual_seed(0)
    model = _randomize(open_clip.CLIP(**config))
    folder.mkdir(exist_ok=True)
    save_file(
        {name: tensor.contiguous() for name, tensor in model.state_dict().items()},
        folder / "open_clip_model.safetensors",
    )
    described = {"model_cfg": config, "preprocess_cfg": {"mean": MEAN, "std": STD}}
    (folder / "open_clip_config.json").write_text(json.dumps(described))
    return folder

"""What a user would write with open_clip alone. tools/compare.py times it beside edge-fsdil."""

import copy
import json
import re
import sys
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import open_clip
import torch
import torch.nn.functional as F
from PIL import Image

DEPTH, LENGTH, BATCH = 9, 4, 4


def read_frames(path: str) -> list[np.ndarray]:
    capture = cv2.VideoCapture(path)
    return [frame for index in range(80) if (frame := capture.read()[1]) is not None and index % 10 == 0]


def classifier(order: dict[str, Any]) -> Callable[[np.ndarray], int]:
    model, _, transform = open_clip.create_model_and_transforms(order["model"], device=order["device"])
    with torch.no_grad():
        classes = model.eval().encode_text(open_clip.tokenize(order["texts"]).to(order["device"]), normalize=True)
    encode: Any = torch.compile(model.visual) if order["kind"] == "compile" else model.visual
    if order["kind"] == "onnx":
        import onnxruntime

        path, size = Path(order["scratch"], "plain.onnx"), model.visual.image_size
        torch.backends.mha.set_fastpath_enabled(False)
        torch.onnx.export(model.visual.cpu(), (torch.zeros(1, 3, *size),), path, input_names=["image"], dynamo=False)
        session = onnxruntime.InferenceSession(path, providers=onnxruntime.get_available_providers()[-2:])

        def encode(image: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(session.run(None, {"image": image.cpu().numpy()})[0]).to(order["device"])

    @torch.inference_mode()
    def classify(frame: np.ndarray) -> int:
        image = transform(Image.fromarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)))[None].to(order["device"])
        with torch.autocast(order["device"], enabled=order["kind"] == "autocast"):
            return int((F.normalize(encode(image).float(), dim=-1) @ classes.T).argmax())

    return classify


class PromptedClip(torch.nn.Module):
    def __init__(self, clip: Any, texts: torch.Tensor) -> None:
        super().__init__()
        self.clip, self.texts = clip.requires_grad_(False), texts
        width, text_width = clip.visual.transformer.width, clip.transformer.width
        self.tokens = torch.nn.ParameterList(0.02 * torch.randn(LENGTH, width) for _ in range(DEPTH))
        self.projectors = torch.nn.ModuleList(torch.nn.Linear(width, text_width) for _ in range(DEPTH))
        self.context = torch.nn.Parameter(clip.token_embedding(texts[0, 1 : 1 + LENGTH]))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        clip, visual = self.clip, self.clip.visual
        x = torch.cat([visual._embeds(images), visual.ln_pre(self.tokens[0]).expand(len(images), -1, -1)], dim=1)
        for layer, block in enumerate(visual.transformer.resblocks):
            if 0 < layer < DEPTH:
                x = torch.cat([x[:, :-LENGTH], self.tokens[layer].expand(len(x), -1, -1)], dim=1)
            x = block(x)
        y = clip.token_embedding(self.texts) + clip.positional_embedding
        for layer, block in enumerate(clip.transformer.resblocks):
            if layer < DEPTH:
                slots = self.projectors[layer](self.tokens[layer]) + (self.context if layer == 0 else 0)
                y = torch.cat([y[:, :1], slots.expand(len(y), -1, -1), y[:, 1 + LENGTH :]], dim=1)
            y = block(y, attn_mask=clip.attn_mask)
        classes = clip.ln_final(y)[torch.arange(len(y)), self.texts.argmax(-1)] @ clip.text_projection
        return (
            clip.logit_scale.exp()
            * F.normalize(visual.ln_post(x[:, 0]) @ visual.proj, dim=-1)
            @ F.normalize(classes, dim=-1).T
        )


def learning_step(order: dict[str, Any], frames: list[np.ndarray]) -> Callable[[np.ndarray], int]:
    """PGO with a teacher model and 77 text positions."""
    clip, _, transform = open_clip.create_model_and_transforms(order["model"], device=order["device"])
    model = PromptedClip(clip.eval(), open_clip.tokenize(order["texts"]).to(order["device"])).to(order["device"])
    teacher, theta = copy.deepcopy(model), [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, average = torch.optim.SGD(theta, 0.002, 0.9, weight_decay=5e-4), [p.detach().clone() for p in theta]
    images = torch.stack([transform(Image.fromarray(frame)) for frame in frames[:BATCH]]).to(order["device"])

    def step(_: np.ndarray) -> int:
        with torch.no_grad():
            taught = teacher(images).softmax(-1)
        logits = model(images)
        task = torch.autograd.grad(
            F.cross_entropy(logits, torch.arange(BATCH, device=logits.device)), theta, retain_graph=True
        )
        knowledge = torch.autograd.grad(F.kl_div(logits.log_softmax(-1), taught, reduction="batchmean"), theta)
        for parameter, g, k in zip(theta, task, knowledge, strict=True):
            parameter.grad = g - (g * k).sum().clamp(max=0) / (k * k).sum().clamp(min=1e-12) * k
        optimizer.step()
        for mean, parameter in zip(average, theta, strict=True):
            mean.lerp_(parameter.detach(), 0.1)
        return int(logits[0].argmax())

    return step


def main() -> None:
    order = json.loads(sys.argv[1])
    frames = read_frames(order["video"])
    work = learning_step(order, frames) if order["kind"] == "learning" else classifier(order)
    work(frames[0])
    startup, seconds = time.time() - order["launched"], []
    for frame in islice(cycle(frames), order["frames"]):
        started = time.perf_counter()
        work(frame)
        seconds.append(time.perf_counter() - started)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) >> 10
    print(
        json.dumps(
            {
                "p50_ms": round(1000 * float(np.median(seconds)), 1),
                "startup_s": round(startup, 2),
                "peak_memory_mb": peak,
            }
        )
    )


if __name__ == "__main__":
    main()

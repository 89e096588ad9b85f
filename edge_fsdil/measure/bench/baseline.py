"""What a user would write with open_clip alone, and its bare tower at its quickest, timed for `bench --compare`.

It runs as a script, so that its start includes nothing of this package.
"""

import copy
import json
import pickle
import sys
import time
import timeit
from collections.abc import Callable
from functools import partial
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

Work = Callable[[list[np.ndarray]], object]  # on BGR frames


def load(order: dict[str, Any]) -> tuple[Any, Any, torch.Tensor]:
    model, _, transform = open_clip.create_model_and_transforms(
        order["model"], order["weights"], device=order["device"]
    )
    return model.eval(), transform, open_clip.tokenize(order["texts"]).to(order["device"])


def frames_to_labels(order: dict[str, Any]) -> Work:
    model, transform, texts = load(order)
    with torch.no_grad():
        classes = model.encode_text(texts, normalize=True)

    @torch.inference_mode()
    def classify(frames: list[np.ndarray]) -> list[int]:
        images = torch.stack([transform(Image.fromarray(cv2.cvtColor(each, cv2.COLOR_BGR2RGB))) for each in frames])
        return list((model.encode_image(images.to(order["device"]), normalize=True) @ classes.T).argmax(1).tolist())

    return classify


def bare_tower(order: dict[str, Any]) -> tuple[Any, dict[int, torch.Tensor]]:
    """At our size, with ready-made inputs by their count: it is spared the crop, the copies and the head."""
    size, counts = order["size"], (1, order["at_once"])
    tower = open_clip.create_model(order["model"], order["weights"], force_image_size=size).visual
    return tower.eval().requires_grad_(False), {count: torch.randn(count, 3, size, size) for count in counts}


def in_openvino(order: dict[str, Any]) -> Work:
    """In the precision that it chooses itself, and compiled for each shape."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    (tower, inputs), core, path = bare_tower(order), openvino.Core(), Path(order["scratch"], "tower.xml")
    if not path.exists():
        openvino.save_model(openvino.convert_model(tower, example_input=inputs[1]), path, compress_to_fp16=False)
    compiled = {}
    for count, images in inputs.items():
        model = core.read_model(path)
        model.reshape(list(images.shape))
        compiled[count] = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": order["threads"]})
    return lambda frames: compiled[len(frames)](inputs[len(frames)].numpy())


def in_cuda_graph(order: dict[str, Any]) -> Work:
    """In FP16."""
    (tower, inputs), graphs = bare_tower(order), dict[int, tuple[Any, ...]]()
    tower, inputs = tower.cuda().half(), {count: images.cuda().half() for count, images in inputs.items()}
    for count, images in inputs.items():
        tower(images)  # what runs for the first time cannot be captured
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs[count] = graph, tower, images, tower(images)  # with all whose memory it uses

    def replay(frames: list[np.ndarray]) -> None:
        graphs[len(frames)][0].replay()
        torch.cuda.synchronize()

    return replay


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
        patches = visual._embeds(images)  # noqa: SLF001 (open_clip has no public way in)
        x = torch.cat([patches, visual.ln_pre(self.tokens[0]).expand(len(images), -1, -1)], dim=1)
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
        embeddings = F.normalize(visual.ln_post(x[:, 0]) @ visual.proj, dim=-1)
        return clip.logit_scale.exp() * embeddings @ F.normalize(classes, dim=-1).T


def learning_step(order: dict[str, Any], frames: list[np.ndarray]) -> Work:
    """PGO with a teacher model and 77 text positions."""
    clip, transform, texts = load(order)
    model = PromptedClip(clip, texts).to(order["device"])
    teacher, theta = copy.deepcopy(model), [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, average = torch.optim.SGD(theta, 0.002, 0.9, weight_decay=5e-4), [p.detach().clone() for p in theta]
    images = torch.stack([transform(Image.fromarray(frame)) for frame in islice(cycle(frames), BATCH)])
    images, labels = images.to(order["device"]), torch.arange(BATCH, device=order["device"]) % 2

    def step(_: list[np.ndarray]) -> int:
        with torch.no_grad():
            taught = teacher(images).softmax(-1)
        logits = model(images)
        task = torch.autograd.grad(F.cross_entropy(logits, labels), theta, retain_graph=True)
        knowledge = torch.autograd.grad(F.kl_div(logits.log_softmax(-1), taught, reduction="batchmean"), theta)
        for parameter, g, k in zip(theta, task, knowledge, strict=True):
            parameter.grad = g - (g * k).sum().clamp(max=0) / (k * k).sum().clamp(min=1e-12) * k
        optimizer.step()
        for mean, parameter in zip(average, theta, strict=True):
            mean.lerp_(parameter.detach(), 0.1)
        return int(logits[0].argmax())

    return step


def milliseconds(work: Work, calls: list[list[np.ndarray]]) -> float:
    """For each picture. The first call is not counted."""
    seconds = [timeit.timeit(partial(work, frames), number=1) / len(frames) for frames in calls[:1] + calls]
    return round(1000 * float(np.median(seconds[1:])), 2)


def times(order: dict[str, Any], frames: list[np.ndarray]) -> dict[str, float]:
    singles = [[frame] for frame in islice(cycle(frames), order["count"])]
    many = list(islice(cycle(frames), order["at_once"]))
    if order["work"] == "step":
        return {"step_ms": milliseconds(learning_step(order, frames), singles)}
    work = {"open_clip": frames_to_labels, "OpenVINO": in_openvino, "CUDA graph": in_cuda_graph}[order["work"]](order)
    work(singles[0])
    is_bare = order["work"] != "open_clip"
    start = {} if is_bare else {"startup_s": round(time.time() - order["launched"], 2)}
    calls = [many] * (3 if is_bare else 1)
    return start | {"p50_ms": milliseconds(work, singles), "at_once_ms": milliseconds(work, calls)}


if __name__ == "__main__":
    order, frames = pickle.load(sys.stdin.buffer)
    torch.set_num_threads(order["threads"])
    print(json.dumps(times(order, frames)))

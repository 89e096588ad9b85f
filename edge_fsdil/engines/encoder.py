"""One open inference engine, shared by every classifier with that backbone, size and engine choice."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from weakref import WeakValueDictionary

import numpy as np

from edge_fsdil.core.arrays import Array, Arrays, chunks
from edge_fsdil.engines.interface import ANSWERS, FEATURES, PATCHES, REFERENCE, Reader, Recipe, Verdict
from edge_fsdil.engines.selection import Towers, open_checked, select
from edge_fsdil.engines.table import EngineSettings
from edge_fsdil.head.head import Head, Judged
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.inputs import Prompts, prompt_inputs
from edge_fsdil.model.readout import CLASSIFYING, PROMPTED, WHOLE, blocks_of, patch_channels, signature_width, spans_of

_PADDING_STEP = 8


@dataclass(frozen=True)
class Runtime:
    backbone: str
    image_size: int
    engine: str
    precision: str
    device: str
    parity: float | None  # the worst cosine with PyTorch's embeddings on this device

    def __str__(self) -> str:
        return f"{self.backbone} at {self.image_size} px, {self.engine} {self.precision} on {self.device}"


class Encoder:
    """Takes any number of images [batch, size, size, 3] at once. Safe across threads."""

    def __init__(self, backbone: Backbone, settings: EngineSettings, opener: Callable[..., Towers[Reader]]) -> None:
        self.backbone, self.settings, self._shape = backbone, settings, backbone.architecture.image
        self.runtime: Runtime  # this and the next are those of the graph that was opened last
        self.batch_size: int
        self.busy_seconds = 0.0  # in the engine, with its copies
        self._opener, self._readers = opener, dict[str, Reader]()
        self._spans = {graph: spans_of(blocks_of(backbone.architecture, graph)) for graph in CLASSIFYING}
        self._no_head = Head.of_nothing(self._spans[WHOLE])
        self._lock, self._next_in_line, self._opening = threading.Lock(), threading.Lock(), threading.Lock()

    def ready_for(self, graph: str) -> "Encoder":
        """Each graph takes memory, so it is opened when it is first needed. The others run on meanwhile."""
        if graph not in self._readers:
            with self._opening:
                if graph not in self._readers:
                    towers = self._opener((graph,))
                    self.runtime, self.batch_size = runtime_of(towers.recipe, towers.verdict), towers.recipe.batch_size
                    self._readers |= towers.opened
        return self

    def answer(
        self, graph: str, prompts: Prompts, head: Head, images: Array, thresholds: Sequence[float]
    ) -> tuple[Judged, Array]:
        """With an `unknown_threshold` for each image. It also gives their signatures."""
        (answers,), entropies = self._run(graph, prompts, head, images, thresholds, [ANSWERS])
        return head.unpacked(answers, entropies), answers[:, -signature_width(self._shape.width) :]

    def see(self, prompts: Prompts, images: Array) -> tuple[Array, Array]:
        """The features of every block, and the patches."""
        graph, thresholds = PROMPTED if prompts.tokens.size else WHOLE, [1.0] * len(images)
        (features, patches), _ = self._run(graph, prompts, self._no_head, images, thresholds, [FEATURES, PATCHES])
        return features, patches

    def _run(
        self, graph: str, prompts: Prompts, head: Head, images: Array, thresholds: Sequence[float], outputs: list[str]
    ) -> tuple[list[Array], Array | None]:
        mixed, entropies, parts = None, None, []
        if prompts.keys is not None:
            mixed, entropies = prompts.mixed(self.see(Prompts.none(self._shape), images)[0][:, self._spans[WHOLE][-1]])
        self.ready_for(graph)
        given = head.inputs(self._spans[graph], patch_channels(self._shape.width))
        for part in chunks(len(images), self.batch_size):
            count = part.stop - part.start
            rows = part if (total := self._padded(count)) == count else part.start + np.arange(total) % count
            own = tuple(thresholds[part]) + (1.0,) * (total - count)
            inputs, layers = given | {"image": images[rows], "thresholds": _column(own)}, self._shape.layers
            if mixed is not None:
                inputs |= prompt_inputs(mixed[rows], layers, total)
            elif graph == PROMPTED:
                inputs |= _repeated(prompts, layers, total)
            with self._turn():
                started, found = time.perf_counter(), self._readers[graph].run(inputs, outputs)
                self.busy_seconds += time.perf_counter() - started
            parts.append([each[:count] for each in found])
        return parts[0] if len(parts) == 1 else [np.concatenate(each) for each in zip(*parts, strict=True)], entropies

    def _padded(self, count: int) -> int:
        """A GPU's engine is set up anew for each shape that it meets, so it is given few."""
        if self.runtime.device == "cpu":
            return count
        return min(1 << (count - 1).bit_length(), count + -count % _PADDING_STEP, self.batch_size)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """With one lock, a lesson would take it again and again before a waiting frame has woken up."""
        with self._next_in_line:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()


# An engine knows by these arrays' identity that it has them already.
@lru_cache(maxsize=64)
def _column(thresholds: tuple[float, ...]) -> Array:
    return np.array(thresholds, np.float32)[:, None]


@lru_cache(maxsize=8)
def _repeated(prompts: Prompts, layers: int, batch: int) -> Arrays:
    return prompt_inputs(prompts.tokens, layers, batch)


_open: WeakValueDictionary[tuple[object, ...], Encoder] = WeakValueDictionary()
_opening = threading.Lock()


def shared_encoder(backbone: Backbone, settings: EngineSettings, graph: str = WHOLE) -> Encoder:
    """It stays open for as long as anything holds it."""
    key = backbone.sha256, backbone.image_size, settings.device, settings.engine, settings.precision
    with _opening:
        encoder = _open.setdefault(key, Encoder(backbone, settings, partial(select, backbone, "inference", settings)))
    return encoder.ready_for(graph)


def reference_encoder(backbone: Backbone, device_config: str | None = None) -> Encoder:
    """FP32 PyTorch on the CPU, which engines are checked against. It needs no build."""
    settings = EngineSettings(REFERENCE.engine, REFERENCE.precision, device_config)
    recipe = partial(Recipe, backbone, REFERENCE, "inference", settings.device)
    return Encoder(backbone, settings, lambda wanted: open_checked(recipe(wanted), Verdict(None))).ready_for(WHOLE)


def runtime_of(recipe: Recipe, verdict: Verdict) -> Runtime:
    backbone, choice, parity = recipe.backbone, recipe.choice, verdict.cosines.get("embeddings")
    return Runtime(backbone.name, backbone.image_size, choice.engine, choice.precision, choice.device, parity)

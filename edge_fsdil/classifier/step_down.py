"""An engine that passed its own check may still label one classifier's pictures otherwise than FP32 does."""

import logging

import numpy as np

from edge_fsdil.classifier.classifier import ClassifierStore
from edge_fsdil.core.arrays import Array, evenly
from edge_fsdil.core.files import locked, write_atomically
from edge_fsdil.engines.encoder import Encoder, reference_encoder, shared_encoder
from edge_fsdil.versions.version import Version
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Progress

_FIRST_COMPARED, _MOST_COMPARED = 3, 16  # shots; the rest only if FP32 makes a difference to the first
_TIE = 0.1  # between two classes this close in probability, any rounding decides

log = logging.getLogger(__name__)


def step_down_if_needed(store: ClassifierStore, draft: Version, shots: Shots, progress: Progress) -> bool:
    """Whether FP32 labels the shots otherwise, in which case the classifier runs in FP32 from now on."""
    reduced, exact = store.encoder(draft), reference_encoder(draft.backbone, store.engine.device_config)
    compared = evenly(len(shots), _MOST_COMPARED)
    for some in (compared[evenly(len(compared), _FIRST_COMPARED)], compared):
        progress("Comparing with FP32", 0, len(some))
        found, expected = (_probabilities(draft, encoder, shots.batch(some)) for encoder in (reduced, exact))
        progress("Comparing with FP32", len(some), len(some))
        if np.allclose(found, expected, atol=_TIE / 2):
            return False
    differences = int((np.maximum(_lead(found, expected), _lead(expected, found)) >= _TIE).sum())
    if not differences:
        return False
    reason = (
        f"{reduced.runtime.engine} {reduced.runtime.precision} labelled {differences} of {len(compared)} shots of "
        f"{draft.origin.domain!r} differently from FP32."
    )
    log.warning("%s This classifier runs in FP32 from now on, until you delete %s.", reason, store.home.step_down_path)
    _built_before_anyone_is_sent_to_it = shared_encoder(draft.backbone, store.engine.in_fp32(), draft.graph)
    with locked(store.home.path):
        write_atomically(store.home.step_down_path, f"{reason}\n".encode())
    return True


def _probabilities(version: Version, encoder: Encoder, images: Array) -> Array:
    """[images, classes]"""
    judged, _ = encoder.answer(version.graph, version.prompts, version.head, images, [1.0] * len(images))
    return judged.probabilities


def _lead(one: Array, other: Array) -> Array:
    """For each shot, how far the first puts its own answer ahead of the other's."""
    return one.max(axis=1) - one[np.arange(len(one)), other.argmax(axis=1)]

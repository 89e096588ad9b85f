"""The end of a graph that classifies: from the tower's taps, through the head, to what comes out."""

from collections.abc import Mapping, Sequence

from edge_fsdil.core.arrays import Operations, Tensor
from edge_fsdil.head.head import judged
from edge_fsdil.model.backbone import Backbone
from edge_fsdil.model.readout import blocks_of, read_out, spans_of

ANSWERS, FEATURES, PATCHES = "answers", "features", "patches"  # a frame takes only the first from the device


def outputs_of(
    xp: Operations,
    backbone: Backbone,
    graph: str,
    given: Mapping[str, Tensor],
    tapped: Sequence[Tensor],
    embedding: Tensor,
) -> dict[str, Tensor]:
    """A picture's `answers` are what the head made of it, and then its look."""
    blocks = blocks_of(backbone.architecture, graph)
    features, patches, signatures = read_out(xp, backbone, blocks, tapped, embedding)
    answers = xp.concatenate([judged(xp, given, features, patches, spans_of(blocks)), signatures], axis=1)
    return {ANSWERS: answers, FEATURES: features, PATCHES: patches}

"""Why a picture got its answer: where it is unusual, and what spoke for its class, as numbers and as a picture."""

import math
from dataclasses import dataclass
from operator import itemgetter

import numpy as np
from PIL import Image, ImageDraw

from edge_fsdil.answering import Demands, Prediction, answers
from edge_fsdil.core.arrays import Array, squared_distances
from edge_fsdil.core.errors import EdgeFsdilError
from edge_fsdil.engines.encoder import Encoder
from edge_fsdil.head.novelty import around_patches
from edge_fsdil.head.sums import windows_of
from edge_fsdil.model.readout import GRID, cell_weights
from edge_fsdil.pictures.crops import Crop
from edge_fsdil.versions.version import Version

PANEL_SIZE = 448  # pixels
_FADE = (0.6, 1.3)  # of `map`: where the colour begins, and where it is full
_RED, _GREEN, _MOST_TINT = (255, 40, 0), (0, 220, 90), 0.65


@dataclass(frozen=True)
class Explanation:
    prediction: Prediction
    map: list[list[float]]  # a number for each patch; higher is more unusual, and taught pictures seldom pass 1
    evidence: list[list[float]] | None  # logits for `best` against the next class; None if no patch has a say

    def drawn(self, pixels: Array) -> Image.Image:
        """Over `pixels`, the same crop at any size: the unusual in red and, beside it, the evidence in green."""
        panels = [_tinted(pixels, np.interp(self.map, _FADE, (0, 1)), _RED, "unusual")]
        if self.evidence is not None:
            shares = np.array(self.evidence).clip(0) / max(np.max(self.evidence), 1e-9)
            panels.append(_tinted(pixels, shares**2, _GREEN, "for the class"))
        return Image.fromarray(np.hstack(panels))


def has_map(version: Version) -> bool:
    return any(lesson.has_patches for lesson in version.lessons)


def explain(version: Version, encoder: Encoder, crop: Crop, demands: Demands) -> Explanation:
    if not has_map(version):
        raise EdgeFsdilError(
            "This classifier has not learned what its pictures' patches look like, so it has no map.",
            "Teach it a lesson with `edge-fsdil learn`.",
        )
    prediction = next(answers(version, encoder, [(crop, demands)])).prediction
    features, patches = version.see(encoder.see, crop.pixels[None])
    maps = [gauge.map(features, patches) for gauge in version.head.gauges if gauge.patch_mean.size]
    unusual, evidence = min(maps, key=itemgetter(0))[1], _evidence(version, features, patches[0])
    if not np.isfinite(unusual).all():
        raise EdgeFsdilError(f"{encoder.runtime} gave values that are not finite.", "Try --precision fp32.")
    return Explanation(prediction, _rows(unusual), None if evidence is None else _rows(evidence))


def _evidence(version: Version, features: Array, patches: Array) -> Array | None:
    """[side, side]. The head is linear in the grids, and they in the patches, so its lead can be shared out.

    The lead counts from midway between the two classes' means. The embedding and the maxima have no share in it.
    """
    head, linear = version.head, version.head.linear
    if version.taught.sum() < 2 or not linear.weight[:, : -version.blocks[-1].width].any():
        return None
    is_taught = np.isin(linear.class_ids, head.mean_ids)
    logits = np.where(is_taught, linear.rows(features)[0], -np.inf)
    rows = [logits.argmax(), np.where(linear.class_ids == linear.class_ids[logits.argmax()], -np.inf, logits).argmax()]
    distances = squared_distances(features, head.means)[0]
    middle = head.means[[np.where(head.mean_ids == linear.class_ids[row], distances, np.inf).argmin() for row in rows]]

    side, direction = math.isqrt(len(patches)), linear.weight[rows[0]] - linear.weight[rows[1]]
    shares, leads = cell_weights(side), direction * (features[0] - middle.mean(axis=0))
    grids = [span for block, span in zip(version.blocks, version.spans, strict=True) if block.kind == "grid"]
    lead = sum(leads[span].reshape(GRID**2, -1).sum(axis=1) for span in grids) @ shares
    # The first grid also shows how each patch differs from its cell's average.
    weight, cells = (each[grids[0]].reshape(GRID**2, -1) for each in (direction, features[0]))
    along = weight @ patches.T / np.linalg.norm(shares @ patches)
    lead += (shares * (along - (weight * cells).sum(axis=1, keepdims=True))).sum(axis=0)
    return around_patches(windows_of(lead[None, :, None]).ravel(), side)


def _rows(values: Array) -> list[list[float]]:
    return values.astype(float).round(4).tolist()


def _tinted(pixels: Array, strengths: Array, color: tuple[int, int, int], caption: str) -> Array:
    picture = Image.fromarray(pixels)
    mask = Image.fromarray((255 * _MOST_TINT * strengths).astype(np.uint8))
    picture.paste(color, mask=mask.resize(picture.size, Image.Resampling.BICUBIC))
    ImageDraw.Draw(picture).text((8, 6), caption, "white", font_size=18, stroke_width=2, stroke_fill="black")
    return np.asarray(picture)

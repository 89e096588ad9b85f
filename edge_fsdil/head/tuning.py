"""The head's constants. A version stores them, so no later tuning changes its answers.

`tools/replay.py --set NAME=VALUE` shows what each is worth.
"""

from typing import Annotated

from msgspec import Meta, Struct

Share = Annotated[float, Meta(ge=0, le=1)]
PositiveShare = Annotated[float, Meta(gt=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=1000)]
Axes = Annotated[int, Meta(ge=0, le=2048)]


class Tuning(Struct, frozen=True):
    # A lesson's sums
    lesson_axes: Axes = 32  # at most, for how its shots differ, and as many for how their views do
    most_revealed: Share = 0.8  # of any shot's squared distance from its mean, along all of those

    # The discriminants
    shrinkage: PositiveShare = 0.03  # the ridge, in 400ths of the whole variance
    most_axes: Axes = 512
    prior_shots: Weight = 8.0  # what the other domains' view of a class is worth
    movement: Weight = 1.0  # how far a class's movement between domains counts as noise
    giveback: Weight = 1.0  # of the distance that a mean of few shots owes to their noise

    # The vote
    blend: Share = 0.5  # 1 leaves only the blocks in it, and 0 only the prompts' own head
    trust: Weight = 0.5  # in held-out shots
    plain_loss: Weight = 0.25  # of held-out shots at half the depth, below which the tower stops there
    least_lead: Share = 0.02  # of the best class's probability; a closer call is unknown

    # Novelty
    patch_ridge: PositiveShare = 0.3  # of the patches' mean variance
    worst_share: PositiveShare = 0.4  # of a picture's windows, which make its patches' score
    mean_share: Share = 0.125  # of the score, for the distance from the nearest class mean
    limit: PositiveShare = 0.45  # of the way from a taught picture's usual score to a stranger's
    lone_limit: PositiveShare = 0.25  # the same for a classifier of one class, whose alarm is "unknown"
    least_room: PositiveShare = 0.15  # between a domain's own usual score and its limit


FOR_ONE_CLASS = Tuning(worst_share=0.05)  # what is not normal is often small

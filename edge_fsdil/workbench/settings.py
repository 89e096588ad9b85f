"""Everything that can be tuned about learning. docs/method.md explains each setting."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.limits import MAX_PROMPT_SLOTS

Count = Annotated[int, Meta(ge=1, le=10_000)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Weight = Annotated[float, Meta(ge=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    epochs: Count | None = None  # None: the method's own, here and below
    batch: Count | None = None
    learning_rate: Positive | None = None
    prompt_length: Annotated[int, Meta(ge=1, le=MAX_PROMPT_SLOTS)] | None = None
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    augment: bool = True
    views: Count = 4
    mask_absent: bool = True

    # PGO-BEn
    momentum: Share = 0.9
    weight_decay: Weight = 5e-4
    clip: Weight = 1.0
    depth: Count = 9
    direction: Literal["vision-to-text", "text-to-vision", "none"] = "vision-to-text"
    start: Literal["neutral", "random"] = "neutral"
    projection: bool = True
    conflict_angle: Annotated[float, Meta(ge=0, le=180)] = 90.0
    average: Literal["beta", "ema", "none"] = "beta"
    beta: Annotated[float, Meta(gt=0, le=100)] = 0.5
    ema_decay: Share = 0.99
    zero_shot_teacher: bool = True

    # The head
    shrinkage: Annotated[float, Meta(gt=0, le=1)] = 0.03
    blend: Share = 0.5
    correct_drift: bool = True
    find_region: bool = True

    # VPrompt; the pool is also L2P's and CODA-Prompt's
    pool: Annotated[int, Meta(ge=1, le=256)] | None = None
    temperature: Positive = 0.1
    kl_weight: Weight = 0.01

    # LwF, EWC and CODA-Prompt
    penalty: Weight | None = None

    def filled(self, defaults: Mapping[str, float]) -> dict[str, Any]:
        """A method's own settings as it uses them: the given ones, and else its defaults."""
        return {key: own if getattr(self, key) is None else getattr(self, key) for key, own in defaults.items()}

    def changed(self, values: Mapping[str, Any]) -> "Settings":
        given = {key.replace("-", "_"): value for key, value in values.items() if value is not None}
        try:
            return msgspec.convert(msgspec.structs.asdict(self) | given, Settings, strict=False)
        except msgspec.ValidationError as error:
            raise EdgeFsdilError(
                f"A learning setting is wrong: {summarize(error)}.",
                f"The settings are {', '.join(self.__struct_fields__)}.",
            ) from error

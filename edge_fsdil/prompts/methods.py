"""The methods that `learn` offers, their settings, and what each takes and gives. Nothing here needs PyTorch."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from edge_fsdil.core.arrays import Array
from edge_fsdil.core.errors import EdgeFsdilError, summarize
from edge_fsdil.core.limits import MAX_PROMPT_SLOTS
from edge_fsdil.versions.version import DEFAULT_METHOD, SUMS_ONLY, Version
from edge_fsdil.workbench.shots import Shots
from edge_fsdil.workbench.workbench import Workbench

Count = Annotated[int, Meta(ge=1, le=10_000)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Weight = Annotated[float, Meta(ge=0, le=1e9)]
Share = Annotated[float, Meta(ge=0, le=1)]

PER_CLASS = "class."  # state under this prefix has a row for each of the version's classes


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Everything that can be tuned about learning. docs/settings.md explains each setting."""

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


@dataclass(frozen=True, eq=False)
class Task:
    parent: Version
    lesson: Shots
    embeddings: Array  # [shots, views, embedding], under the parent's prompts
    settings: Settings
    bench: Workbench


class Trainer:
    """A method at work on one task."""

    defaults: dict[str, float] = {}  # its own values for the settings that have none
    fixed: dict[str, Any] = {}  # the settings that define it, whatever is given

    def __init__(self, task: Task) -> None:
        self.task = replace(task, settings=task.settings.changed(self.fixed))
        self.settings, self.lesson = self.task.settings, task.lesson
        self.used = self.own_settings(task.settings, len(task.lesson))

    @classmethod
    def own_settings(cls, settings: Settings, pictures: int) -> dict[str, Any]:
        return settings.changed(cls.fixed).filled(cls.schedule(pictures) | cls.defaults)

    @staticmethod
    def schedule(pictures: int) -> dict[str, float]:
        """PGO-BEn's. The paper has 20 epochs, which take two cores minutes for a dozen shots."""
        return {"epochs": 6, "batch": 4 if pictures <= 32 else 8, "learning_rate": 0.002}

    def train(self) -> Version:
        """The parent with another `state`, `prompts` and `own_head`."""
        raise NotImplementedError


Train = Callable[[Task], Version]


def _trained_by(trainer: str) -> Train:
    """It is imported when it first trains, since PyTorch comes with it."""
    return lambda task: pkgutil.resolve_name(f"{__package__}.{trainer}")(task).train()


METHODS: dict[str, Train | None] = {
    DEFAULT_METHOD: _trained_by("pgo_ben:PgoNames"),
    "pgo-ben": _trained_by("pgo_ben:PgoBen"),
    SUMS_ONLY: None,
    "vprompt": _trained_by("vprompt:VPrompt"),
}


def method_for(parent: Version, name: str | None) -> str:
    """A pool and deep prompts cannot grow out of each other, so a home stays with the kind it began with."""
    has_pool = parent.prompts.keys is not None
    name = name or ("vprompt" if has_pool else DEFAULT_METHOD)
    if name not in METHODS:
        raise EdgeFsdilError(f"Unknown method {name!r}.", f"Choose one of {', '.join(METHODS)}.")
    if name != SUMS_ONLY and len(parent.prompts.tokens) and has_pool != (name == "vprompt"):
        raise EdgeFsdilError(
            f"This classifier's prompts were learned by {'vprompt' if has_pool else 'PGO-BEn'}, "
            f"which {name} cannot continue.",
            f"Leave --method out, or start another home with --home for {name}.",
        )
    return name

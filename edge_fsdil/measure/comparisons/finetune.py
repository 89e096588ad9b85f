"""Plain prompt fine-tuning: each paper's model, with cross-entropy over every class and nothing against forgetting."""

from dataclasses import replace

from edge_fsdil.prompts.methods import Task
from edge_fsdil.prompts.pgo_ben import PgoBen
from edge_fsdil.prompts.vprompt import VPrompt


class Finetune(PgoBen):
    def __init__(self, task: Task) -> None:
        plain = task.settings.changed({"projection": False, "average": "none", "mask_absent": False})
        super().__init__(replace(task, settings=plain))


class FinetuneTasks(VPrompt):
    """For new classes: one prompt and a linear head."""

    def __init__(self, task: Task) -> None:
        super().__init__(replace(task, settings=task.settings.changed({"pool": 1, "mask_absent": False})))

    @classmethod
    def defaults(cls, pictures: int) -> dict[str, float]:
        return super().defaults(pictures) | {"pool": 1}

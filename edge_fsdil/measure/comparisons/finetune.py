"""Plain prompt fine-tuning: cross-entropy over every class seen so far, and nothing against forgetting."""

from dataclasses import replace

from edge_fsdil.learning.method import Task
from edge_fsdil.learning.pgo_ben import PgoBen


class Finetune(PgoBen):
    def __init__(self, task: Task) -> None:
        plain = task.settings.changed({"projection": False, "average": "none", "mask_absent": False})
        super().__init__(replace(task, settings=plain))

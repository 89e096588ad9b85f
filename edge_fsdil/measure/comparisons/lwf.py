"""Learning without forgetting (Li and Hoiem): cross-entropy plus distillation from the previous model."""

from torch import Tensor

from edge_fsdil.measure.comparisons.finetune import Finetune
from edge_fsdil.prompts.pgo_ben import divergence

TEMPERATURE = 2.0


class Lwf(Finetune):
    @classmethod
    def defaults(cls, pictures: int) -> dict[str, float]:
        return super().defaults(pictures) | {"penalty": 1.0}

    def consults_teacher(self) -> bool:
        return True

    def losses(self, logits: Tensor, labels: Tensor, teacher: Tensor | None) -> list[Tensor]:
        (loss,) = super().losses(logits, labels, None)
        if teacher is None:
            return [loss]
        return [loss + self.used["penalty"] * TEMPERATURE**2 * divergence(teacher / TEMPERATURE, logits / TEMPERATURE)]

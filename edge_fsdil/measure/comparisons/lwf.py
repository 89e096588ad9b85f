"""Learning without forgetting (Li and Hoiem): cross-entropy plus distillation from the previous model."""

from torch import Tensor

from edge_fsdil.learning.pgo_ben import divergence
from edge_fsdil.measure.comparisons.finetune import Finetune

TEMPERATURE, PENALTY = 2.0, 1.0


class Lwf(Finetune):
    def consults_teacher(self) -> bool:
        return True

    def losses(self, logits: Tensor, labels: Tensor, teacher: Tensor | None) -> list[Tensor]:
        (loss,) = super().losses(logits, labels, None)
        if teacher is None:
            return [loss]
        weight = PENALTY if self.settings.penalty is None else self.settings.penalty
        return [loss + weight * TEMPERATURE**2 * divergence(teacher / TEMPERATURE, logits / TEMPERATURE)]

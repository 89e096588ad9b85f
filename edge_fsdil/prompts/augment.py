# HANDOVER: edge_fsdil.prompts.batches
from edge_fsdil.prompts.batches import *  # noqa: F403

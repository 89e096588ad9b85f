# HANDOVER: edge_fsdil.model.inputs
from edge_fsdil.model.inputs import *  # noqa: F403

# HANDOVER: edge_fsdil.pictures.crops
from edge_fsdil.pictures.crops import *  # noqa: F403

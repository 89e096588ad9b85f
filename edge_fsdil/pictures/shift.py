# HANDOVER: edge_fsdil.pictures.frame
from edge_fsdil.pictures.frame import *  # noqa: F403

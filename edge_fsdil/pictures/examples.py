# HANDOVER: edge_fsdil.pictures.folders
from edge_fsdil.pictures.folders import *  # noqa: F403

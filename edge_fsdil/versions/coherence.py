# HANDOVER: edge_fsdil.versions.file
from edge_fsdil.versions.file import *  # noqa: F403

# HANDOVER: edge_fsdil.learning.edits
from edge_fsdil.learning.edits import *  # noqa: F403

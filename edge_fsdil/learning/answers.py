# HANDOVER: edge_fsdil.learning.next_version
from edge_fsdil.learning.next_version import *  # noqa: F403

# HANDOVER: test_page_teaching.py sets `_SUSPECT_ODDS` by this path.
__import__("sys").modules[__name__] = __import__("sys").modules["edge_fsdil.learning.next_version"]

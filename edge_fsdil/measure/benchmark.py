# HANDOVER: edge_fsdil.measure.bench.benchmark
from edge_fsdil.measure.bench.benchmark import *  # noqa: F403

"""`bench`: latency, start-up, learning time, memory and power. It starts in benchmark.py."""

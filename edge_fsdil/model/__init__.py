"""Frozen towers with prompt slots: loading them, running them in PyTorch, writing them as ONNX."""

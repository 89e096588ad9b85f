"""The running classifier: hot swap, the frame loop and decisions. No PyTorch."""

"""Frames and pictures, and the one preprocessing path. No PyTorch."""

"""Plain data shared by every layer. No PyTorch."""

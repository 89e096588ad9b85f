"""What lives on disk: versions, the pointer, site settings and backbones. No PyTorch."""

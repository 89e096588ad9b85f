"""A site's folder and its file: cameras, views and settings."""

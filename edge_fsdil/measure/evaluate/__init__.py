"""`evaluate`: methods compared on a sequence of domains or classes. It starts in api.py."""

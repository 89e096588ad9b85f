"""`doctor`: checks of this device and its libraries, each with its cure. It starts in device.py."""

"""`doctor`: checks of this device and its libraries. Each finding that is not fine names its cure."""

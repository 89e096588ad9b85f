"""The public Python interface, on which the commands and the service are built."""

"""The HTTP service and the command line. Every module here is private."""

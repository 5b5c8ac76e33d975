"""HTTP and the command line. Every name in this package is private."""

VERSION = "0.1.0"

"""Running compiled models: in this process, or on a pool of worker processes."""

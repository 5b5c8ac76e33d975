"""The models and sessions: on disk, and loaded into the pool."""

"""Devices as worker processes, and the scheduler that feeds them. See docs/scheduling.md."""

from engine.pool.model import PooledModel
from engine.pool.pool import Pool
from engine.pool.scheduler import Reply
from engine.pool.settings import ModelSpec, PoolSettings, QueuePolicy, Scheduling
from engine.pool.stats import DeviceStatus, ModelStats

__all__ = [
    "DeviceStatus",
    "ModelSpec",
    "ModelStats",
    "Pool",
    "PoolSettings",
    "PooledModel",
    "QueuePolicy",
    "Reply",
    "Scheduling",
]

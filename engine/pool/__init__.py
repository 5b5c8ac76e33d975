"""Devices as worker processes, and the scheduler that feeds them. See docs/scheduling.md."""

from engine.pool.settings import ModelSpec, PoolSettings, QueuePolicy, Scheduling
from engine.pool.stats import DeviceStatus, ModelStats

__all__ = ["DeviceStatus", "ModelSpec", "ModelStats", "PoolSettings", "QueuePolicy", "Scheduling"]

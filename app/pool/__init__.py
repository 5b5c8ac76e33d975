"""Devices as worker processes, and the scheduler that feeds them. See docs/scheduling.md."""

from app.pool.delivery import Reply
from app.pool.errand import Errand
from app.pool.model import PooledModel
from app.pool.parcel import Parcel
from app.pool.pool import Pool
from app.pool.settings import ModelSpec, PoolSettings, QueuePolicy, Scheduling
from app.pool.stats import DeviceStatus, ModelStats, Times

__all__ = [
    "DeviceStatus",
    "Errand",
    "ModelSpec",
    "ModelStats",
    "Parcel",
    "Pool",
    "PoolSettings",
    "PooledModel",
    "QueuePolicy",
    "Reply",
    "Scheduling",
    "Times",
]

"""A simulated IPU. Only the names exported here are public."""

from simulator import expr
from simulator.device import Device

__all__ = ["Device", "expr"]

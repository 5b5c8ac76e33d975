"""What the device refuses. The engine adds the name of the node that asked for it."""


class DeviceError(ValueError):
    """A device, an expression or a primitive was given something it cannot take."""


class IndexOutOfRange(DeviceError):
    """A kernel met an index outside its tensor."""

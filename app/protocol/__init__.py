"""The Open Inference Protocol: bytes to arrays and back. Nothing here touches the network."""

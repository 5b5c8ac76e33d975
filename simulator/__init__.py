"""A simulated IPU. Only the names exported here are public."""

"""The plan: how numpy gets a device program's values fast. The cost model never reads it."""

"""Programs, their values and types, and what a primitive declares. All else builds on it."""

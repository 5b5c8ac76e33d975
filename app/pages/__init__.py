"""The two web pages: the console, and the report on a model's profile."""

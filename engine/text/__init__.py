"""Text in, answers out: what lies around a model that takes tokens. See docs/text.md."""

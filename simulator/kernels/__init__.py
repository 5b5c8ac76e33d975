"""The numpy behind the primitives on the hot path. Nothing here bears on the IPU's figures."""

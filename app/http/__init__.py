"""Everything between a socket and the repository: the gate, bodies, metrics and routes."""

"""Device code. Each kernel has a version in plain torch, against which the load check compares it."""

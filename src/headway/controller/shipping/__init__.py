"""What an export gets beside its weights, and how it reaches the hub."""

"""The HTTP server through which a user's agent reaches the policy, and the three APIs that it speaks."""

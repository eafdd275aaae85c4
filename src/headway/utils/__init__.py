"""Small tools with no reinforcement learning in them."""

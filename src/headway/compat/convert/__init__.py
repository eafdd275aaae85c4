"""`headway convert`: turn another trainer's job into headway's settings."""

"""Read the peers' launch scripts and settings, without running any of them."""

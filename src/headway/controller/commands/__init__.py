"""What the controller does for each command."""

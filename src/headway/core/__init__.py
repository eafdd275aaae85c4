"""Types, settings, errors, and the messages that pass between packages."""

"""The settings: one schema for the file, the flags, the keywords and the reference page."""

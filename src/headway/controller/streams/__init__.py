"""Data that the user's code makes while the run goes on."""

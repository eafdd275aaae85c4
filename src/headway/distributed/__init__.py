"""Process groups and FSDP."""

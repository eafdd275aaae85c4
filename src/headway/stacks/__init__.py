"""Stack dumps of other processes."""

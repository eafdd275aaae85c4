"""One file for each algorithm. A file here that defines `PRESET` needs no other registration."""

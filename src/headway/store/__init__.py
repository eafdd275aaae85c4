"""Read and write the files of a run folder. Nothing here needs torch."""

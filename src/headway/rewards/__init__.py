"""Score completions with functions, reward models and a judge."""

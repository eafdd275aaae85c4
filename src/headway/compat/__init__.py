"""Other trainers' jobs and reward functions."""

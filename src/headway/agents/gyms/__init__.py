"""Text games and simulated users, which answer each reply with an observation and a reward."""

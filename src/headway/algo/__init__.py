"""The maths: advantages, losses, KL control and schedules."""

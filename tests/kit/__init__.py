"""What the tests share: tiny models, a learner in this process, and real runs in their own."""

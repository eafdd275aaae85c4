"""The learner, which holds the models and updates their weights from batches, and the controller's client for it."""

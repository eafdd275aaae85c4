"""The controller, which plans every step and holds no model."""

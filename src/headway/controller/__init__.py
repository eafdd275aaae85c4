"""The process that plans every step. It holds no model. Start reading at `loop.py`."""

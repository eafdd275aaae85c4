"""The processes that restart others: the caller, the keeper, and a gang of ranks."""

"""The built-in engine: a core that speaks HTTP, and ranks that each hold a shard of the model."""

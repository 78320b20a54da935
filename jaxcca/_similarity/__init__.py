"""How alike two networks' layers are, for every pair of them at once."""

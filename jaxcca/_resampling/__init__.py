"""How rows depend on each other, and refits to parts of them that respect it."""

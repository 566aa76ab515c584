"""Looking inside a worker's ranks while they run: their stacks, their progress, and commands beside them."""

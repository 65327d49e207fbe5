"""Reading a network: its graph, its skips and its cost."""

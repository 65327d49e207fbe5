"""Exact changes to a network: isolating its blocks, folding branches, and the exact conversion."""

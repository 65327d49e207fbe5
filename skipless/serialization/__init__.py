"""Networks and weights on disk. Nothing here runs code from a file."""

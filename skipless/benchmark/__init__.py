"""`skipless compare` and its recipes."""

"""Where models come from: names, factories and our own families."""

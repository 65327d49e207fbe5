"""Methods as Lightning callbacks."""

"""Images: finding, decoding, splitting and augmenting them."""

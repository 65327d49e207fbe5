"""Fitting a plain network of a given size to its teacher by least squares."""

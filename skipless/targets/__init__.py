"""Chips and their compilers."""

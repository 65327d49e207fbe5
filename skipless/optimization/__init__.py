"""The search behind `skipless optimize`: what to do with each block so that a network fits its chip."""

"""The layers that skipless puts into networks."""

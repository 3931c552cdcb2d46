"""The codecs in Triton. Only coded bytes cross the bus."""

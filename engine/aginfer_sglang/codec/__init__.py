"""Coded KV pages: their formats, the codecs in torch, and the same in Triton."""

"""Why this machine will or will not run the engine. Only `probe` and `kernel` import torch, each as a subprocess."""

"""The layers of neural networks, as PyTorch defines them."""

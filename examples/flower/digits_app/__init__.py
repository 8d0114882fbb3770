"""A Flower app that learns the digits with PyTorch."""

"""The built-in training loops. They use only public names, so you can copy one and change it."""

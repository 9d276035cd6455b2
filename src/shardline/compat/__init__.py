"""Code that exists only for compatibility: with verl, with old checkpoints, and with private APIs."""

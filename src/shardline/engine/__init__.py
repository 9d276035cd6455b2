"""The inference engines, which turn token ids into sampled token ids. Start reading at `interface.py`."""

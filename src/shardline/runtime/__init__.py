"""The ranks as one job: its start, signals, failures and health."""

"""Runs the ranks as one job: start-up, signals, failures, worker processes, and the device of each rank."""

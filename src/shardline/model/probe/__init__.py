"""Finds the fastest correct way to run a model, by trying each way on a tiny copy."""

"""Timing, logging, trackers, health warnings and the report."""

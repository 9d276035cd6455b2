"""Translates verl's config keys into shardline's."""

"""Streams of examples that know their position, and their sources."""

"""Modules that every layer may import."""

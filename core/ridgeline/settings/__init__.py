"""Typed settings, presets and sweeps."""

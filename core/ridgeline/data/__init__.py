"""Offline datasets: the store and its importers."""

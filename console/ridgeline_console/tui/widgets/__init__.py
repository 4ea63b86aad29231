"""Widgets that render their own lines and refresh only the lines that changed."""

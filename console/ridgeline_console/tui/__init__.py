"""The terminal user interface: a Textual app, its pages and its widgets."""

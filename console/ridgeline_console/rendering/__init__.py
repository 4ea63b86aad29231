"""Rich text and renderables shared by the CLI and the TUI."""

"""The path task and its two backends, the built-in simulator and Minecraft."""

"""The path in real Minecraft, through Project Malmo's `malmoenv` protocol."""

"""Running trained agents: evaluation, dataset recording, playback and video."""

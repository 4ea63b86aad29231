"""Components that the agents share."""

"""The benchmark behind scripts/bench and scripts/demo."""

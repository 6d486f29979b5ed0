"""Everything that the probe knows about vLLM."""

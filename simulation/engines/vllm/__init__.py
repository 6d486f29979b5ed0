"""vLLM, as its release 0.26.0 starts and schedules."""

"""SGLang, as its release 0.5.17 starts and schedules."""

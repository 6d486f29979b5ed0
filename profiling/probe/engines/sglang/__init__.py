"""SGLang behind the probe: its models, kernels, pools and scheduler."""

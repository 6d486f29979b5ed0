"""SGLang 0.5.17's scheduling policy and loop, on the engine and the costs of `simulation.core`."""

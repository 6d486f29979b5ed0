from tests.latency.conftest import dooly, fake_probe, no_shipped_data, tiny, without_vllm

__all__ = ["dooly", "fake_probe", "no_shipped_data", "tiny", "without_vllm"]

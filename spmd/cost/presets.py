"""The machines that have a name, as the keys of a hardware file. docs/time.md gives each figure's origin."""

from collections.abc import Mapping

NODE_SIZE = 8
_MIB = 2**20


def _flops(half: float, single: float, double: float, float8: float | None = None) -> dict[str, float]:
    narrow = dict.fromkeys(["float8_e4m3fn", "float8_e5m2"], float8) if float8 else {}
    return {"bfloat16": half, "float16": half, "float32": single, "float64": double, **narrow}


_H100: dict[str, object] = {
    "flops": _flops(989e12, 67e12, 67e12, float8=1979e12),
    "tf32": False,
    "memory": 81_559 * _MIB,
    "memory_bandwidth": 3350e9,
    "latency": 5e-6,
    "bandwidth": 450e9,
    "switch_reduces": True,
    "node_size": None,
    "network_latency": 20e-6,
    "network_bandwidth": 50e9,
    "kernel_latency": 1.2e-6,
    "launch_latency": 12e-6,
    "matmul_efficiency": 0.78,
    "sustained_clock": 0.85,
    "attention_efficiency": {"flash2": 0.44, "cudnn": 0.68, "flash1": 0.176},
    "memory_efficiency": 0.85,
    "link_efficiency": 0.92,
    "network_efficiency": 0.92,
}
_A100 = _H100 | {
    "flops": _flops(312e12, 19.5e12, 19.5e12),
    "memory": 81_920 * _MIB,
    "memory_bandwidth": 2039e9,
    "latency": 7.8e-6,
    "bandwidth": 300e9,
    "switch_reduces": False,
    "kernel_latency": 2e-6,
    "matmul_efficiency": 0.8,
    "sustained_clock": 1.0,
    "attention_efficiency": {"flash2": 0.79, "cudnn": 0.79, "flash1": 0.335},
    "memory_efficiency": 0.77,
    "link_efficiency": 0.82,
}
_H200 = _H100 | {"memory": 143_771 * _MIB, "memory_bandwidth": 4800e9}
_B200 = _H100 | {
    "flops": _flops(2250e12, 75e12, 37e12, float8=4500e12),
    "memory": 183_359 * _MIB,
    "memory_bandwidth": 7700e9,
    "latency": 7.5e-6,
    "bandwidth": 900e9,
    "kernel_latency": 1e-6,
    "matmul_efficiency": 0.7,
    "sustained_clock": 0.68,
    "attention_efficiency": {"flash2": 0.25, "cudnn": 0.7, "flash1": 0.1},
    "memory_efficiency": 0.84,
    "link_efficiency": 0.84,
}
_NODES = {"node_size": NODE_SIZE}

PRESETS: Mapping[str, Mapping[str, object]] = {
    "h100": _H100,
    "h100-cluster": _H100 | _NODES,
    "a100": _A100,
    "a100-cluster": _A100 | _NODES | {"network_bandwidth": 25e9},
    "h200": _H200,
    "h200-cluster": _H200 | _NODES,
    "b200": _B200,
    "b200-cluster": _B200 | _NODES,
}

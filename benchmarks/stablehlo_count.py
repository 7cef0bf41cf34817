"""Compiles a StableHLO file for an H100, with no GPU, and counts what one clean step would do.

Run it as `python -m benchmarks.stablehlo_count FILE`, in a Python that has JAX 0.10 with its CUDA
plug-in and `nvidia-cuda-nvcc-cu12`. It prints JSON. Nothing is autotuned, and every matrix product
goes to cuBLAS. A kernel counts as reading all of each operand, and caches count for nothing.
"""

import importlib.util
import json
import math
import os
import re
import sys
from collections import Counter
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.experimental import topologies

H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
}
LAUNCH_NOTHING = ("after-all", "bitcast", "constant", "get-tuple-element", "parameter", "tuple")
INSTRUCTION = re.compile(
    r"%(?P<name>\S+) = (?P<shape>.*?) (?P<kind>[a-z-]+)\((?P<operands>.*?)\)(?P<rest>.*)"
)


def compiled(path: Path):
    device_info = " ".join(f"{key}: {value}" for key, value in H100.items())
    target = (
        f'gpu_device_info {{{device_info}}} platform_name: "CUDA" '
        'dnn_version_info {major: 9 minor: 10} device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    topology = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    (toolkit,) = importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations
    options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = toolkit
    options.env_option_overrides = [
        ("xla_gpu_autotune_level", 0),
        ("xla_gpu_disable_gpuasm_optimizations", True),
        ("xla_gpu_enable_triton_gemm", False),
    ]
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(path.read_text())
        devices = xla_client.DeviceList(tuple(topology.devices))
        return topology.devices[0].client.compile(module, devices, options)


def bytes_in(shape: str) -> int:
    """Leaves out s8, which here is only cuBLAS's workspace."""
    return sum(
        int(bits or 8) // 8 * math.prod(int(side) for side in sides.split(",") if side)
        for bits, sides in re.findall(r"\b(?:pred|(?!s8)[a-z]+(\d+))\[([\d,]*)\]", shape)
    )


def count(hlo: str, heading: str) -> Counter[str]:
    """What one computation does. A clean step takes the branch that moves the most."""
    body = hlo[hlo.index(f"\n{heading} ") :].partition("\n}")[0]
    sizes, total = {}, Counter()
    for found in INSTRUCTION.finditer(body):
        sizes[found["name"]] = bytes_in(found["shape"])
        if found["kind"] in ("call", "while"):
            raise SystemExit(f"This step has a {found['kind']}, whose cost depends on the run.")
        if found["kind"] == "conditional":
            names = re.findall(r"%[\w.-]+", re.split("control-pred|metadata", found["rest"])[0])
            total += max((count(hlo, name) for name in names), key=lambda one: one["moved"])
            total["conditionals"] += 1
        elif found["kind"] not in LAUNCH_NOTHING:
            operands = re.findall(r"%([\w.-]+)", found["operands"])
            total["moved"] += sum(sizes[name] for name in (found["name"], *operands))
            total["launches"] += 1
    return total


def main() -> None:
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    program = compiled(Path(sys.argv[1]))
    counts = count(re.sub(r"/\*.*?\*/", "", program.hlo_modules()[0].to_string()), "ENTRY")
    temporary = program.get_compiled_memory_stats().temp_size_in_bytes
    print(json.dumps({"conditionals": 0, **counts, "temporary": temporary}))


if __name__ == "__main__":
    main()

"""A Numba cache for the generic CPU, shared by machines with different vector widths."""

import os
import subprocess
import sys

# One dense layer on a host that reports AVX-512 or does not. The generated code is generic in both cases.
DENSE_LAYER_SCRIPT = """
import sys
import numpy as np
from llvmlite import binding

features = binding.get_host_cpu_features()
features["avx512f"] = sys.argv[1] == "avx512"
binding.get_host_cpu_features = lambda: features

from koopman_ros.models.kernels.simd import LANE_COUNT, apply_dense_layer

rng = np.random.default_rng(0)
x = rng.normal(size=(6, 3))
weights = rng.normal(size=(4, LANE_COUNT))
result = np.zeros((6, LANE_COUNT))
layer = np.array([0, 3, LANE_COUNT, 0])
apply_dense_layer(x.ravel(), 3, 6, weights.ravel(), layer, result.ravel(), False)
np.testing.assert_allclose(result, x @ weights[:3] + weights[3])
print(sum(apply_dense_layer.stats.cache_hits.values()))
"""


def test_a_generic_cache_from_an_avx512_host_works_on_an_avx2_host(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    for host, expected_cache_hits in (("avx512", 0), ("avx2", 1)):
        command = [sys.executable, "-c", DENSE_LAYER_SCRIPT, host]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert int(result.stdout) == expected_cache_hits

import json
import os
import subprocess
import sys


def test_another_process_gets_the_gemm_from_disk_without_the_prover(tmp_path):
    def compile_once():
        environment = {**os.environ, "TILELANG_CACHE_DIR": str(tmp_path), "TILELANG_FORCE_TARGET": "sm_90a"}
        command = [sys.executable, "-m", "benchmarks.compile_time"]
        figures = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
        return figures["from_cache"], figures["tvm"]

    assert [compile_once(), compile_once()] == [(False, True), (True, False)]

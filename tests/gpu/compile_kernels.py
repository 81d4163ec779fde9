"""Compiles the CUDA kernels with nvcc, for each architecture that is named. It needs no GPU."""

import sys
from concurrent.futures import ThreadPoolExecutor

from torchspill.ops.cuda_builder import CudaBuilder

if __name__ == "__main__":
    for path in ThreadPoolExecutor().map(lambda name: CudaBuilder(name).build(), sys.argv[1:]):
        print(path)

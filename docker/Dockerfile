# The pinned, unpatched stack for Linux on x86-64 with NVIDIA driver 580 or newer (CUDA 13).
# From the repository root: docker build -f docker/Dockerfile -t slimecp .
#
# SGLang compiles kernels at first use, with the devel image's nvcc and build-essential's g++.
FROM nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04

# The verbs libraries let NCCL use InfiniBand.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap build-essential ca-certificates git ibverbs-providers libibverbs1 libnuma1 librdmacm1 \
        python3 python3-dev python3-pip \
    && rm -rf /var/lib/apt/lists/*

ENV VIRTUAL_ENV=/opt/venv PATH=/opt/venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""
WORKDIR /opt/slimecp

# The lock comes first, so that a change to the source rebuilds only the last layer. It includes flash-attn 4.
COPY requirements.lock ./
COPY scripts/lib/uv.sh scripts/lib/
SHELL ["/bin/bash", "-euo", "pipefail", "-c"]
RUN source scripts/lib/uv.sh \
    && ln -s "$(find_uv)" /usr/local/bin/uv \
    && uv venv --python /usr/bin/python3.12 "$VIRTUAL_ENV" \
    && uv pip install --no-cache --no-deps --compile-bytecode --requirements requirements.lock

COPY . .
RUN uv pip install --no-cache --no-deps --no-build-isolation --editable . && slimecp --version

# Compiled and downloaded kernels. Name the volume (-v slimecp-kernels:/kernels), or each container builds them again.
ENV SGLANG_CACHE_DIR=/kernels/sglang SGLANG_JIT_CACHE_DIR=/kernels/sglang/jit FLASHINFER_WORKSPACE_BASE=/kernels \
    TRITON_CACHE_DIR=/kernels/triton TORCHINDUCTOR_CACHE_DIR=/kernels/inductor CUDA_CACHE_PATH=/kernels/cuda \
    TVM_FFI_CACHE_DIR=/kernels/tvm-ffi
VOLUME /kernels

CMD ["bash"]

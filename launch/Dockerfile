# From the checkout's root:
#
#   docker build -f launch/Dockerfile -t shardline .
#   docker run --gpus all --ipc=host --ulimit memlock=-1 --stop-timeout 900 -v "$PWD:/job" \
#       shardline --config gsm8k_grpo.yaml
#
# SGLang compiles kernels when it starts, so the image keeps the CUDA compiler. That compiler, torch and
# SGLang's own kernels must be of one CUDA version, and PyPI's torch is built for an older one.
ARG BASE=nvidia/cuda:13.4.1-devel-ubuntu24.04
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        python3-dev python3-venv libnuma1 libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

COPY pyproject.toml README.md LICENSE /opt/shardline/
COPY src /opt/shardline/src
COPY yaml /opt/shardline/yaml
COPY launch /opt/shardline/launch
ARG EXTRAS=sglang,math
ARG TORCH_INDEX=https://download.pytorch.org/whl/cu134
RUN pip install --no-cache-dir --extra-index-url "${TORCH_INDEX}" "/opt/shardline[${EXTRAS}]"

# The caches are on the mounted volume, so that a new container does not download and compile again.
ENV TORCHINDUCTOR_CACHE_DIR=/job/.cache/torchinductor
ENV XDG_CACHE_HOME=/job/.cache HF_HOME=/job/.cache/huggingface TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840
WORKDIR /job
ENTRYPOINT ["torchrun", "--standalone", "--nproc-per-node=auto", "-m", "shardline"]

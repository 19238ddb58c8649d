# From the repository's root: docker build -f deploy/Dockerfile -t headrace .

# The devel image, because Triton and FlashInfer compile for models that were not prebuilt.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/headrace
ENV PATH=/opt/headrace/bin:$PATH PIP_NO_CACHE_DIR=1

# Dependencies and kernels come before the source, so that a change of code rebuilds neither.
# This torch is built for the base image's CUDA. Another must be within the extra's range.
ARG TORCH="torch==2.11.*"
RUN --mount=source=pyproject.toml,target=/tmp/pyproject.toml \
    python -c 'import tomllib; \
project = tomllib.load(open("/tmp/pyproject.toml", "rb"))["project"]; \
extras = project["optional-dependencies"]; \
print(*project["dependencies"], *extras["cuda"], *extras["gateway"], *extras["tracing"], sep="\n")' > /tmp/requirements.txt \
    && pip install -r /tmp/requirements.txt "$TORCH" \
    && rm /tmp/requirements.txt

# FlashInfer loads a prebuilt module on any card, so the image runs only on those listed here.
# 8.0 is Ampere and Ada, 9.0a is Hopper, 10.0f is the B200 and the B300, and 12.0f is the RTX 50
# series and the RTX PRO 6000.
ARG CUDA_ARCHS="8.0 9.0a 10.0f 12.0f"
ARG HEAD_SIZES="64 128"
ARG DTYPES="bfloat16"
# "--windows" for Phi-3 and Mistral 7B v0.1, "--fp8-kv" for --kv-cache-dtype fp8.
ARG VARIANTS=""
ARG MAX_JOBS=4
RUN --mount=source=deploy/prebuild_kernels.py,target=/tmp/prebuild_kernels.py \
    --mount=type=tmpfs,target=/tmp/build \
    FLASHINFER_WORKSPACE_BASE=/tmp/build FLASHINFER_CUDA_ARCH_LIST="$CUDA_ARCHS" \
    python /tmp/prebuild_kernels.py --head-sizes $HEAD_SIZES --dtypes $DTYPES $VARIANTS

RUN --mount=target=/tmp/source pip install --no-deps /tmp/source

# Everything that is written goes under this home: downloaded models and compiled kernels.
RUN useradd --uid 10001 --create-home --home-dir /cache headrace
USER 10001
WORKDIR /cache
VOLUME /cache
ENV HOME=/cache HEADRACE_HOST=0.0.0.0

# 8000 is for the HTTP APIs, which HEADRACE_HTTP_PORT=8000 turns on.
EXPOSE 50051 8000 9470
HEALTHCHECK --interval=10s --timeout=8s --start-period=15m CMD ["python", "-c", \
    "import os, urllib.request as web; web.build_opener(web.ProxyHandler({})).open(f\"http://127.0.0.1:{os.getenv('HEADRACE_METRICS_PORT', 9470)}/readyz\")"]
ENTRYPOINT ["headrace", "serve"]

# From the repository's root: docker build -f ci/Dockerfile -t paceline .
FROM python:3.11-slim

# Triton's launcher and the CPU kernels are compiled at the first start.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY engine/paceline engine/paceline
COPY kernels/paceline_kernels kernels/paceline_kernels
COPY harness/paceline_bench harness/paceline_bench
COPY suites suites
# PyTorch's wheels bring CUDA's libraries; the host gives the driver.
RUN pip install --no-cache-dir -c constraints.txt ".[audio,ray,s3,tensorizer,tracing,video]"

RUN useradd --uid 1000 --create-home paceline && install -d -o paceline /cache
USER 1000
WORKDIR /home/paceline
ENV XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton HF_HUB_DISABLE_TELEMETRY=1 RAY_USAGE_STATS_ENABLED=0
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
# A container must listen on every interface, so it makes a key unless it is given one.
ENTRYPOINT ["paceline", "serve", "--host", "0.0.0.0", "--api-key-file", "/cache/api-key"]

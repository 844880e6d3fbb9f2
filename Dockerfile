# docker build --target serve --tag fidicl-serve .     (a CPU service; see docs/how-to/serve.md)
FROM python:3.12-slim AS serve
COPY . /opt/fidicl
RUN UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 UV_COMPILE_BYTECODE=1 \
    bash /opt/fidicl/launch/install.sh /opt/env serve && \
    useradd fidicl && mkdir /cache && chown fidicl /cache
ENV PATH=/opt/env/bin:$PATH FIDICL_CACHE_DIR=/cache HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
USER fidicl
EXPOSE 8000
HEALTHCHECK --start-period=10m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["fidicl", "serve", "--classifier", "/classifier", "--host", "0.0.0.0"]

# The default target, for training and evaluation:
# docker build --build-arg EXTRAS=cuda,gcs --tag fidicl .     (or cuda12 or tpu; tasks builds stores)
# JAX's wheels bring CUDA's libraries and libtpu, so one plain base serves both.
FROM python:3.12-slim
ARG EXTRAS=cuda,gcs
# Without these, NCCL finds no InfiniBand, and hosts talk over TCP.
RUN apt-get update && \
    apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 && \
    rm -rf /var/lib/apt/lists/*
COPY . /opt/fidicl
RUN UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1 UV_COMPILE_BYTECODE=1 \
    bash /opt/fidicl/launch/install.sh /opt/env "$EXTRAS"
# Kubernetes mounts NVIDIA's driver under /usr/local/nvidia.
ENV PATH=/opt/env/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1
WORKDIR /work
ENTRYPOINT ["fidicl"]

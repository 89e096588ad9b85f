# edge-fsdil on a CPU, x86-64 or Arm: a container (docs/install.md), or the Home Assistant app (docs/home-assistant.md).
# Only Home Assistant's Supervisor passes BUILD_ARCH, which chooses the app in the last line.
ARG BUILD_ARCH

FROM debian:bookworm-slim AS base

RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv tzdata \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
# PyTorch has a layer of its own, so that an upgrade does not fetch it again. Its C++ tests and headers go unused.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY docker/constraints.txt /opt/constraints.txt
RUN python3 -m venv /opt/venv \
    && pip install --upgrade pip \
    && pip install --constraint /opt/constraints.txt --index-url "$TORCH_INDEX" --no-deps torch torchvision \
    && rm -rf /opt/venv/lib/*/site-packages/torch/test /opt/venv/lib/*/site-packages/torch/include

# The last two are named since the package leaves them out under a Jetson's kernel, which a build there shares.
COPY . /opt/edge-fsdil
RUN pip install --constraint /opt/constraints.txt /opt/edge-fsdil onnxruntime opencv-python-headless \
    && python3 -m edge_fsdil.measure.doctor.libraries

# The variable outranks site.toml, so the server and its health check cannot disagree.
ENV EDGE_FSDIL_PORT=8321
HEALTHCHECK --interval=30s --timeout=15s --start-period=2m CMD ["python3", "/opt/edge-fsdil/docker/healthcheck.py"]

FROM base AS container
# New volumes take these two folders' owner.
RUN useradd --uid 10001 --user-group --groups video --create-home edge-fsdil \
    && install --directory --owner edge-fsdil --group edge-fsdil --mode 700 /site
USER edge-fsdil
WORKDIR /site
VOLUME ["/site", "/home/edge-fsdil"]
ENV EDGE_FSDIL_SITE=/site
EXPOSE 8321
ENTRYPOINT ["edge-fsdil"]
CMD ["serve", "--phone"]

FROM base AS container-app
# Backups hold /data, and so the site. config.yaml leaves the backbones and ~/.cache out of them.
ENV HOME=/data EDGE_FSDIL_SITE=/data/site
# No port is published. Home Assistant serves the page, over HTTPS if it has that.
ENV EDGE_FSDIL_HOST=0.0.0.0 EDGE_FSDIL_PLAIN_HTTP=true
ENV EDGE_FSDIL_SUPERVISOR=http://supervisor EDGE_FSDIL_INGRESS_PEER=172.30.32.2
ENTRYPOINT ["python3", "/opt/edge-fsdil/docker/home_assistant_app.py"]

FROM container${BUILD_ARCH:+-app}

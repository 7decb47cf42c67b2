# From the checkout's root; docs/launching.md has the details.
#   docker build -f docker/Dockerfile -t distlog .
#   docker build -f docker/Dockerfile -t distlog:cuda --build-arg VARIANT=cu130 .

# Any image with bash, python3 and its venv module.
ARG BASE=python:3.11-slim

# Empty, unless `--build-context wheels=FOLDER` replaces it.
FROM scratch AS wheels

FROM ${BASE}
# PyTorch's name for a build: cpu, or a CUDA version. The CUDA wheels bring their own libraries.
ARG VARIANT=cpu
# For a mirror, "--index-url URL". With no network, "--no-index" and a folder of wheels.
ARG PIP_OPTIONS=""
# torch asks for a user's name and others for a home, and a bare id has neither.
ENV PATH=/opt/venv/bin:$PATH USER=distlog HOME=/tmp

COPY . /opt/distlog
RUN --mount=type=bind,from=wheels,target=/wheels \
    python3 -m venv /opt/venv \
    && install="pip install --no-cache-dir --find-links /wheels --constraint /opt/distlog/constraints.txt" \
    && $install --no-deps --index-url "https://download.pytorch.org/whl/$VARIANT" $PIP_OPTIONS torch \
    && $install $PIP_OPTIONS "/opt/distlog[tensorboard]" \
    && mkdir /data && chown 1000:1000 /data

USER 1000:1000
WORKDIR /data
CMD ["distlog", "demo"]

# From the repository's root:
#   docker build -f deploy/Dockerfile --target daemon -t aginfer-daemon:0.2.0 .
#   docker build -f deploy/Dockerfile --target engine -t aginfer-engine:0.2.0 .

FROM python:3.11-slim-bookworm AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY daemon daemon
COPY engine engine
RUN pip wheel --no-deps --wheel-dir /wheels .

# A devel image, since SGLang compiles kernels as it starts.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS engine
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl g++ libnuma1 libssl-dev ninja-build python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/cache/aginfer aginfer \
    && python3 -m venv /opt/aginfer
ENV PATH=/opt/aginfer/bin:$PATH
RUN --mount=source=requirements.lock,target=/requirements.lock \
    pip install --no-cache-dir --constraint /requirements.lock sglang==1.0.1 \
    --extra-index-url https://download.pytorch.org/whl/cu134
RUN --mount=from=wheel,source=/wheels,target=/wheels --mount=source=requirements.lock,target=/requirements.lock \
    pip install --no-cache-dir --constraint /requirements.lock /wheels/*.whl
USER 10001
# Otherwise a container that was given no GPU would serve on the CPU.
ENV AGINFER_DEVICE=gpu
ENTRYPOINT ["aginfer"]
CMD ["serve", "--host", "0.0.0.0"]

FROM python:3.11-slim-bookworm AS daemon
RUN --mount=from=wheel,source=/wheels,target=/wheels --mount=source=requirements.lock,target=/requirements.lock \
    pip install --no-cache-dir --constraint /requirements.lock /wheels/*.whl
USER 10001
ENV AGINFER_HOST=0.0.0.0
EXPOSE 8300
ENTRYPOINT ["aginfer"]
CMD ["daemon"]

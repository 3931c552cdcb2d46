# From the repository's root, for TARGET in daemon, engine and gateway:
#   docker build -f deploy/Dockerfile --target TARGET -t aginfer-TARGET:0.2.0 .
# In a folder that `aginfer files` wrote there is no source. Add `--build-context wheel=FOLDER`, with the wheel in it.

ARG SGLANG_IMAGE=lmsysorg/sglang:v1.0.1

FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml README.md requirements.lock requirements-cpu.lock ./
COPY daemon daemon
COPY deploy deploy
COPY engine engine
COPY examples examples
RUN pip wheel --no-deps --wheel-dir /wheels .

FROM scratch AS wheel
COPY --from=build /wheels /

FROM ${SGLANG_IMAGE} AS engine
# curl is for the probes, and the rest for the page hasher that SGLang compiles when the disk tier starts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl g++ libssl-dev ninja-build \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=wheel,target=/wheels --mount=source=requirements.lock,target=/requirements.lock \
    python3 -m pip install --no-cache-dir --break-system-packages --constraint /requirements.lock /wheels/*.whl
# FlashInfer makes links inside its own package as it loads a model.
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/cache/aginfer aginfer \
    && find / -xdev -type d -path '*/flashinfer_cubin/cubins*' -exec chown aginfer {} +
USER 10001
WORKDIR /var/cache/aginfer
# Without AGINFER_DEVICE, a container that was given no GPU would serve on the CPU.
ENV HOME=/var/cache/aginfer AGINFER_DEVICE=gpu
# SGLang's image is made for root, so the build fails here if this user cannot run its Python.
RUN aginfer --version
ENTRYPOINT ["aginfer"]
CMD ["serve", "--host", "0.0.0.0"]

# These two have no SGLang to disagree with, so they take the lock that also pins the extras.
FROM python:3.11-slim-bookworm AS gateway
RUN --mount=source=requirements-cpu.lock,target=/requirements.lock \
    pip install --no-cache-dir --constraint /requirements.lock smg
COPY --chmod=755 deploy/gateway/launch /usr/local/bin/launch
USER 10001
EXPOSE 8200
ENTRYPOINT ["launch"]

FROM python:3.11-slim-bookworm AS daemon
RUN --mount=from=wheel,target=/wheels --mount=source=requirements-cpu.lock,target=/requirements.lock \
    pip install --no-cache-dir --constraint /requirements.lock "$(echo /wheels/*.whl)[otel]"
USER 10001
ENV AGINFER_HOST=0.0.0.0
EXPOSE 8300
ENTRYPOINT ["aginfer"]
CMD ["daemon"]

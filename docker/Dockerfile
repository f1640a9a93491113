# From the repository's root: docker build -f docker/Dockerfile -t hushring .
# The last stage holds only /opt/hushring, to be copied into another image. docs/guide/containers.md shows how.
ARG CUDA_IMAGE=nvidia/cuda:13.0.1-base-ubuntu24.04

FROM ${CUDA_IMAGE} AS build
WORKDIR /src
COPY scripts/setup.sh scripts/requirements.txt scripts/toolkit.py scripts/
# NVIDIA's images name their CUDA. For 12, take a -devel one, which has the compiler.
RUN CUDA_MAJOR=${CUDA_VERSION%%.*} scripts/setup.sh
COPY . .
RUN cmake --preset default -DHUSHRING_TESTS=OFF \
    && cmake --build --preset default \
    && docker/stage.sh build /opt/hushring

FROM ${CUDA_IMAGE} AS runtime
COPY --from=build /opt/hushring /opt/hushring
ENV PATH=/opt/hushring/bin:${PATH}

FROM scratch AS files
COPY --from=build /opt/hushring /opt/hushring

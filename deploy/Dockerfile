# migload as a load generator, without torch, the planner or a server. From the root of the repository:
#   docker build --file deploy/Dockerfile --tag migload:0.1.0 .
ARG PYTHON_IMAGE=python:3.12-slim

FROM ${PYTHON_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml hatch_build.py constraints.txt README.md LICENSE ./
COPY loadtest loadtest
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
RUN python -m venv /opt/migload \
    && /opt/migload/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/migload /opt/migload
ENV PATH=/opt/migload/bin:$PATH PYTHONUNBUFFERED=1
RUN useradd --uid 1000 --create-home migload
USER 1000
WORKDIR /home/migload
CMD ["migload", "--help"]

# Build from the repository's root: docker build -f deploy/Dockerfile -t llm-server .
# It listens beyond loopback, so clients need a key: docker exec CONTAINER llm-server keys add NAME

FROM python:3.11-slim-bookworm AS build
WORKDIR /src
RUN python -m venv /opt/llm-server
COPY pyproject.toml requirements.txt requirements-extras.txt README.md CHANGELOG.md CONTRIBUTING.md ./
RUN /opt/llm-server/bin/pip install --no-cache-dir -r requirements.txt
COPY config/config.example.yml config/config.schema.json config/
COPY deploy/nginx.conf deploy/vllm.sbatch deploy/
COPY deploy/monitoring deploy/monitoring
COPY deploy/systemd deploy/systemd
COPY docs docs
COPY tools/npm_packages.py tools/
COPY llm_server llm_server
RUN /opt/llm-server/bin/pip install --no-cache-dir -c requirements-extras.txt '.[oidc,otel]'

FROM python:3.11-slim-bookworm
# `serve` runs its private Redis from this package. tini reaps the workers of a front that has crashed.
RUN apt-get update \
    && apt-get install -y --no-install-recommends redis-server tini \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --home-dir /var/lib/llm-server --no-create-home --shell /usr/sbin/nologin llm-server \
    && install -d -o llm-server -g llm-server -m 700 /var/lib/llm-server \
    && mkdir /etc/llm-server \
    && echo 'listen: 0.0.0.0:8400' > /etc/llm-server/config.yml
COPY --from=build /opt/llm-server /opt/llm-server
# XDG_DATA_HOME makes the volume the default data_dir.
ENV PATH=/opt/llm-server/bin:$PATH \
    LLM_SERVER_CONFIG=/etc/llm-server/config.yml \
    XDG_DATA_HOME=/var/lib
USER 10001
VOLUME /var/lib/llm-server
EXPOSE 8400
HEALTHCHECK --interval=30s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:8400'); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["tini", "--", "llm-server"]
CMD ["serve", "--listen", "0.0.0.0:8400"]

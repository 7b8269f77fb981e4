# Build from the repository's root. To use your own application instead of the example:
#
#   docker build -f deploy/Dockerfile --build-context app=../shop \
#       --build-arg APP=shop.orders --build-arg MARKER=build-41 -t shop:build-41 .
#
# That folder needs a requirements.txt, even an empty one.
ARG BASE=python:3.13-slim

FROM scratch AS app
ARG EXAMPLE=blue
COPY deploy/example/${EXAMPLE}/ /

FROM ${BASE} AS build
RUN pip install --no-cache-dir uv
ENV UV_PROJECT_ENVIRONMENT=/opt/venv UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /src
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY runtime runtime
COPY routing routing
COPY worker worker
# Builds the wheel, and installs it with the locked dependencies.
RUN uv sync --frozen --no-dev --no-editable
COPY --from=app /requirements.txt ./
# Naming Driftway (.) again resolves both sets of requirements together, so a conflict fails the
# build. Otherwise the app's would replace packages that Driftway needs.
RUN uv pip install --python /opt/venv --requirements requirements.txt .
# Secrets are removed in this stage, so that no layer of the image has them. The app's folder is a
# separate build context, which this repository's .dockerignore does not cover.
COPY --from=app / /app
RUN find /app '(' -name .git -o -name .env -o -name '.env.*' -o -name .driftway ')' \
    -prune -exec rm -rf {} +

FROM ${BASE}
COPY --from=build /opt/venv /opt/venv
COPY --from=build --chown=10001:10001 /app /app
WORKDIR /app
USER 10001:10001
ARG APP=shop
ARG MARKER=
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1
ENV DW_APP=${APP} DW_V2_CURRENT_COMPATIBILITY=${MARKER} DW_HTTP=0.0.0.0:9464
EXPOSE 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-I", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 9464); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
# No shell or init is needed: dw runs as PID 1, handles signals and reaps orphan processes.
ENTRYPOINT ["dw"]
CMD ["worker"]

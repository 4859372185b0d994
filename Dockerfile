# An image for `multibox serve`, without PyTorch. It serves the bundled model by default.
#
#   docker build -t multibox .
#   docker run -p 127.0.0.1:8000:8000 -v "$PWD/runs/cells:/model:ro" multibox --model /model

FROM python:3.14-slim

RUN --mount=target=/source pip install --no-cache-dir "/source[serve]"

RUN useradd --create-home multibox
USER multibox
WORKDIR /home/multibox

EXPOSE 8000
HEALTHCHECK --start-period=30s CMD ["python", "-c", \
    "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/health', timeout=5)"]
ENTRYPOINT ["multibox", "serve", "--host", "0.0.0.0"]

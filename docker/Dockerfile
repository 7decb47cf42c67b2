# This image has never been built. From the checkout's root:
#   docker build -f docker/Dockerfile -t distlog .
#   docker run --rm --init --user "$(id -u)" -v "$PWD:/data" distlog demo
FROM python:3.11-slim

COPY README.md constraints.txt pyproject.toml setup.cfg /src/
COPY distlog /src/distlog
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[tensorboard]"

# torch asks for the user's name, and an id given with --user has none.
ENV USER=distlog
WORKDIR /data
ENTRYPOINT ["distlog"]
CMD ["demo"]

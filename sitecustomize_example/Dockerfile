# Adds autopatch to an image that has Python, and torch for its hardware. From the repository's root:
#
#   docker build -f sitecustomize_example/Dockerfile --build-arg BASE_IMAGE=my/torch-image -t trainer .
#   docker run --init -v "$PWD:/job" -w /job trainer python train.py
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

COPY pyproject.toml README.md LICENSE /tmp/autopatch/
COPY autopatch /tmp/autopatch/autopatch
COPY rules /tmp/autopatch/rules
COPY sitecustomize_example /tmp/autopatch/sitecustomize_example
RUN python3 -m pip install --no-cache-dir /tmp/autopatch

# This takes the place of the base image's entrypoint. If that one sets up drivers, add it after "--".
ENTRYPOINT ["python3", "-m", "autopatch", "exec", "--"]
CMD ["bash"]

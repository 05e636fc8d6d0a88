# One image for `docker run` and for configs/kuberay.yaml. It has never been built: no container
# runtime was at hand where Octavo was tested.
#   docker build -t octavo .
#   docker run --init --gpus all --shm-size 4g --stop-timeout 660 -p 8000:8000 \
#     -e OCTAVO_API_KEY -e HF_TOKEN -v octavo:/home/octavo/.cache octavo
FROM python:3.11-slim

# Triton compiles its launchers with a C compiler. torch's wheel brings CUDA's libraries.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY octavo /src/octavo
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

# Without this, NVIDIA's runtime may leave the driver's libraries out.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# By number, so that Kubernetes can tell that it is not root.
RUN useradd --create-home --uid 1000 --user-group octavo
USER 1000:1000
WORKDIR /home/octavo
ENV HOME=/home/octavo
# Models and compiled kernels.
RUN mkdir -p /home/octavo/.cache/huggingface
VOLUME /home/octavo/.cache
EXPOSE 8000 8001
ENTRYPOINT ["octavo"]
CMD ["serve", "--host", "0.0.0.0"]

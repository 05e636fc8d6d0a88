# This file has never been built: no container runtime was at hand where Octavo was tested.
#   docker build -t octavo .
#   docker run --gpus all --shm-size 4g -p 8000:8000 -e OCTAVO_API_KEY octavo serve --host 0.0.0.0
FROM python:3.11-slim

# Triton compiles its launchers with a C compiler. torch's wheel brings CUDA's libraries.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY octavo /src/octavo
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

RUN useradd --create-home octavo
USER octavo
# Models and compiled kernels.
RUN mkdir /home/octavo/.cache
VOLUME /home/octavo/.cache
EXPOSE 8000 8001
ENTRYPOINT ["octavo"]
CMD ["serve", "--host", "0.0.0.0"]

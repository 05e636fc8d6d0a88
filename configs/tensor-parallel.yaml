# Two groups of two ranks each: four GPUs if there are any, else CPU cores.
# Run it with `octavo serve --config configs/tensor-parallel.yaml`, or on your cluster with `serve deploy`.
# Every key under `args` is described in docs/deploying.md.

proxy_location: HeadOnly

http_options:
  host: 127.0.0.1 # 0.0.0.0 opens it to the network; set OCTAVO_API_KEY first
  port: 8000

applications:
  - name: octavo
    import_path: octavo.cluster.application:build_app
    args:
      version: 1
      model: openai-community/gpt2
      replicas: 2
      engine:
        tensor_parallel_size: 2

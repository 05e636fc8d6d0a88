# One replica on one GPU.
# Run it with `octavo serve --config configs/gpu.yaml`, or on your cluster with `serve deploy`.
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
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      replicas: 1
      cpus_per_replica: 2 # one drives the GPU, and one makes text
      engine:
        device: cuda
        gpu_memory_utilization: 0.9

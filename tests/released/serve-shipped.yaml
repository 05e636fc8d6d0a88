# From zero to four replicas with the load, on GPUs if there are any.
# Run it with `octavo serve --config configs/autoscaling.yaml`, or on your cluster with `serve deploy`.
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
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      autoscaling:
        min_replicas: 0
        max_replicas: 4
        target_queued_tokens: 8192
        target_kv_usage: 0.7
        upscale_delay_s: 10
        downscale_delay_s: 300
      max_queued_requests: 1024 # more than this get a 429
      replica_wait_s: 300 # must cover a start from zero

# Several models behind one endpoint. Clients choose with the `model` field.
# Run it with `octavo serve --config configs/multi-model.yaml`, or on your cluster with `serve deploy`.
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
      models:
        - model: HuggingFaceTB/SmolLM2-135M-Instruct
          served_model_name: chat
          replicas: 1
        - model: google-t5/t5-small
          served_model_name: translate
          autoscaling: # holds nothing while nobody uses it
            min_replicas: 0
            max_replicas: 2

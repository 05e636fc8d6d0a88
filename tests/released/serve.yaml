proxy_location: EveryNode

http_options:
  host: 0.0.0.0
  port: 8443
  ssl_certfile: /etc/octavo/http.crt
  ssl_keyfile: /etc/octavo/http.key

applications:
  - name: production
    route_prefix: /
    import_path: octavo.cluster.application:build_app
    args:
      version: 1
      gateways: 3
      gateways_on_head: false
      api_key: sesame
      max_body_bytes: 1000000
      grpc_port: 8001
      grpc_host: 0.0.0.0
      grpc_certfile: /etc/octavo/grpc.crt
      grpc_keyfile: /etc/octavo/grpc.key
      grpc_client_ca: /etc/octavo/clients.crt
      grpc_compression: gzip
      models:
        - model: example/chat-model
          served_model_name: chat
          cpus_per_replica: 4
          routing: least_loaded
          max_queued_requests: 100
          max_failovers: 1
          replica_wait_s: 45.5
          drain_timeout_s: 90
          max_surge_percent: 25
          max_output_bytes: 5000000
          chat_template: "{{ messages[0].content }}"
          lora_modules:
            sql: /adapters/sql
          enable_lora_routes: true
          autoscaling:
            min_replicas: 1
            max_replicas: 6
            target_queued_tokens: 2048
            target_kv_usage: 0.5
            upscale_delay_s: 3
            downscale_delay_s: 120
          engine:
            tokenizer: example/tokenizer
            revision: v2
            trust_remote_code: true
            load_format: dummy
            dtype: half
            device: cuda
            tensor_parallel_size: 2
            gpu_memory_utilization: 0.8
            block_size: 32
            max_model_len: 4096
            max_num_seqs: 64
            max_num_batched_tokens: 2048
            enforce_eager: true
            overlap_steps: false
            kernel_backend: reference
            generation_config: vllm
            max_logprobs: 5
            max_logits_bytes: 1048576
            prompt_lookup_tokens: 3
            max_loras: 2
            max_lora_rank: 16
            max_lora_bytes: 100000000
            stall_timeout_s: 30
            seed: 7
        - model: example/token-model
          replicas: 2
          chat_template: # an empty key means the default
          engine:
            device: cpu
            skip_tokenizer_init: true
            cpu_memory_utilization: 0.1
            num_kv_blocks: 500
            enable_prefix_caching: false
            enable_lora: false

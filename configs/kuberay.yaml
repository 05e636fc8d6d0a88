# A KubeRay RayService. Its schema is checked in CI, but it has not been run on Kubernetes.
# Build an image with Octavo, bash and wget (for KubeRay's probes), name it below, and `kubectl apply`.

apiVersion: ray.io/v1
kind: RayService
metadata:
  name: octavo
spec:
  serveConfigV2: |
    proxy_location: HeadOnly # so that losing a worker cuts no connection
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: octavo
        import_path: octavo.cluster.application:build_app
        args:
          version: 1
          model: HuggingFaceTB/SmolLM2-1.7B-Instruct
          gateways: 2
          cpus_per_replica: 2
          autoscaling:
            min_replicas: 1
            max_replicas: 8
          drain_timeout_s: 600
          engine:
            device: cuda # not auto: there may be no GPU node yet
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head runs gateways, and no replica
      template:
        spec:
          containers:
            - name: ray-head
              image: &image your-registry/octavo:0.1.0
              resources:
                limits: { cpu: "4", memory: 8Gi }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 660
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: { cpu: "4", memory: 32Gi, nvidia.com/gpu: "1" }
                # KubeRay's own probe asks a local Serve proxy, which these pods do not have.
                readinessProbe:
                  exec:
                    command: [bash, -c, "wget -T 2 -q -O- http://localhost:52365/api/local_raylet_healthz | grep success"]

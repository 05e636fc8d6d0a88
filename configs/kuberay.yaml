# Octavo on Kubernetes, with KubeRay 1.7. It has not run on a real cluster; see docs/deploying.md.
#
#   docker build -t your-registry/octavo:0.1.0 . && docker push your-registry/octavo:0.1.0
#   kubectl create secret generic octavo --from-literal=api-key=... --from-literal=hf-token=...
#   kubectl apply -f configs/kuberay.yaml
#
# Clients then use http://octavo:8000.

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
    authOptions:
      mode: token # or any pod could run code through Ray's ports
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the head runs gateways, and no replica
      template:
        metadata:
          labels:
            app.kubernetes.io/instance: octavo
        spec:
          terminationGracePeriodSeconds: &grace 660 # drain_timeout_s, and time to exit
          securityContext: &user
            runAsNonRoot: true
            fsGroup: 1000 # the image's, so that it can write to the model cache
          # KubeRay mounts /dev/shm itself, as large as the container's memory.
          volumes: &volumes
            - name: models
              persistentVolumeClaim: { claimName: octavo-models }
          containers:
            - name: ray-head
              image: &image your-registry/octavo:0.1.0
              resources:
                limits: { cpu: "4", memory: 8Gi }
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              env:
                - name: OCTAVO_API_KEY
                  valueFrom:
                    secretKeyRef: { name: octavo, key: api-key }
                - &hub-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: { name: octavo, key: hf-token, optional: true }
                # The hook below has drained the head by the time it gets SIGTERM.
                - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "0" }
              lifecycle:
                preStop:
                  exec:
                    command: [octavo, drain]
              volumeMounts: &mounts
                - { name: models, mountPath: /home/octavo/.cache/huggingface }
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: *grace
            securityContext: *user
            volumes: *volumes
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: { cpu: "4", memory: 32Gi, nvidia.com/gpu: "1" }
                env:
                  - *hub-token
                  # After SIGTERM, how long Ray lets this pod's replicas finish their streams.
                  - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "630" }
                # KubeRay's own probe asks a local Serve proxy, which these pods do not have.
                readinessProbe:
                  httpGet: { path: /api/healthz, port: 52365 }
                  timeoutSeconds: 5
                volumeMounts: *mounts
---
# KubeRay's own Service, octavo-serve-svc, includes the workers, where nothing listens.
apiVersion: v1
kind: Service
metadata:
  name: octavo
spec:
  selector:
    app.kubernetes.io/instance: octavo
    ray.io/node-type: head
    ray.io/serve: "true" # KubeRay sets it while the head's proxy is healthy
  ports:
    - { name: http, port: 8000, targetPort: serve }
---
# Models are downloaded once, for all pods. The storage class must allow that.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: octavo-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi

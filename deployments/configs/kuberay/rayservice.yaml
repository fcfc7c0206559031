# This has not run on Kubernetes. docs/operations.md says what it needs.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: vlmtap
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: vlmtap
        route_prefix: /
        import_path: vlmtap.deployments.app:build
        args:
          model: llava-hf/llava-1.5-7b-hf
          store_root: s3://my-bucket/stores
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray wants a token, and only this makes KubeRay give its pods one
    # One pod, because KubeRay may build the application before a worker's GPU has joined.
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: example.com/vlmtap:0.1.0  # yours, with vlmtap[cuda]
              envFrom:
                - secretRef: {name: vlmtap}
              resources:
                limits: {cpu: 12, memory: 48Gi, nvidia.com/gpu: 1}

# This has not run on Kubernetes. docs/how-to/deploy.md says what it needs.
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
              image: example.com/vlmtap:0.2.0  # yours, with vlmtap and a C compiler
              envFrom:
                - secretRef: {name: vlmtap}  # VLMTAP_API_KEY; the service does not start without it
              resources:
                limits: {cpu: 12, memory: 48Gi, nvidia.com/gpu: 1}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            # For vLLM's queues, NCCL and Ray's object store. A container's own /dev/shm has 64 MB.
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 16Gi}

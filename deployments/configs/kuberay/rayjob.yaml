# This has not run on Kubernetes. docs/how-to/deploy.md says what it needs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: vlmtap-extract
spec:
  entrypoint: >-
    vlmtap extract s3://my-bucket/images s3://my-bucket/features
    --model llava-hf/llava-1.5-7b-hf --tap layer.16:image:mean --replicas 2
  backoffLimit: 2  # each retry resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}  # Ray wants a token, and only this makes KubeRay give its pods one
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: &image example.com/vlmtap:0.2.0  # yours, with vlmtap and a C compiler
              envFrom: &secrets
                - secretRef: {name: vlmtap, optional: true}
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: 12, memory: 48Gi, nvidia.com/gpu: 1}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              # For vLLM's queues, NCCL and Ray's object store. A container's own /dev/shm has 64 MB.
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 16Gi}

# serve run deployments/configs/llava-1.5-7b-2gpu-compiled.yaml
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: vlmtap
    route_prefix: /
    import_path: vlmtap.deployments.app:build
    args:
      model: llava-hf/llava-1.5-7b-hf
      tensor_parallel: 2
      # Declared points are compiled into CUDA graphs. Requests may then tap no other point of the decoder.
      taps:
        - final:last
        - layer.16:image:mean

# serve run deployments/configs/cpu-quickstart.yaml
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: vlmtap
    route_prefix: /
    import_path: vlmtap.deployments.app:build
    args:
      model: HuggingFaceTB/SmolVLM-256M-Instruct
      processor_args:
        do_image_splitting: false  # one tile an image, not up to 17

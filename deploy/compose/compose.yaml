name: migload-split
services:
  triton-0-3g-40gb:
    image: nvcr.io/nvidia/tritonserver:25.08-py3
    command:
    - tritonserver
    - --model-repository=/staged/triton-0-3g-40gb
    - --model-control-mode=explicit
    - --load-model=resnet50
    - --allow-gpu-metrics=false
    ports:
    - 127.0.0.1:8000:8000
    - 127.0.0.1:8001:8001
    volumes:
    - type: bind
      source: ${MODEL_REPOSITORY:-../../model_repository}
      target: /models
      read_only: true
      bind:
        create_host_path: false
    - type: volume
      source: staged
      target: /staged
      read_only: true
    shm_size: 2g
    ulimits:
      memlock: -1
    healthcheck:
      test:
      - CMD
      - curl
      - --fail
      - --silent
      - http://localhost:8000/v2/health/ready
      interval: 5s
      start_period: 10m
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            device_ids:
            - ${MIG_GPU0_SLICE0:-run-devices.sh-to-set-MIG_GPU0_SLICE0}
            capabilities:
            - gpu
    depends_on:
      stage-0:
        condition: service_completed_successfully
  stage-0:
    image: migload:0.1.0
    command:
    - python
    - -m
    - migload.serving.deploy.stage
    - /models
    - /staged/triton-0-3g-40gb
    - '{"slice":"3g.40gb","models":["resnet50"],"max_batch":16,"queue_delay":"1ms"}'
    user: "0"
    network_mode: none
    volumes:
    - type: bind
      source: ${MODEL_REPOSITORY:-../../model_repository}
      target: /models
      read_only: true
      bind:
        create_host_path: false
    - type: volume
      source: staged
      target: /staged
  triton-1-2g-20gb:
    image: nvcr.io/nvidia/tritonserver:25.08-py3
    command:
    - tritonserver
    - --model-repository=/models
    - --model-control-mode=explicit
    - --load-model=distilbert
    - --allow-gpu-metrics=false
    ports:
    - 127.0.0.1:8010:8000
    - 127.0.0.1:8011:8001
    volumes:
    - type: bind
      source: ${MODEL_REPOSITORY:-../../model_repository}
      target: /models
      read_only: true
      bind:
        create_host_path: false
    shm_size: 2g
    ulimits:
      memlock: -1
    healthcheck:
      test:
      - CMD
      - curl
      - --fail
      - --silent
      - http://localhost:8000/v2/health/ready
      interval: 5s
      start_period: 10m
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            device_ids:
            - ${MIG_GPU0_SLICE1:-run-devices.sh-to-set-MIG_GPU0_SLICE1}
            capabilities:
            - gpu
  triton-2-2g-20gb:
    image: nvcr.io/nvidia/tritonserver:25.08-py3
    command:
    - tritonserver
    - --model-repository=/models
    - --model-control-mode=explicit
    - --load-model=distilbert
    - --allow-gpu-metrics=false
    ports:
    - 127.0.0.1:8020:8000
    - 127.0.0.1:8021:8001
    volumes:
    - type: bind
      source: ${MODEL_REPOSITORY:-../../model_repository}
      target: /models
      read_only: true
      bind:
        create_host_path: false
    shm_size: 2g
    ulimits:
      memlock: -1
    healthcheck:
      test:
      - CMD
      - curl
      - --fail
      - --silent
      - http://localhost:8000/v2/health/ready
      interval: 5s
      start_period: 10m
    deploy:
      resources:
        reservations:
          devices:
          - driver: nvidia
            device_ids:
            - ${MIG_GPU0_SLICE2:-run-devices.sh-to-set-MIG_GPU0_SLICE2}
            capabilities:
            - gpu
volumes:
  staged: {}

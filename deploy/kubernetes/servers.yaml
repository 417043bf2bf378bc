apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-0-3g-40gb
  namespace: migload
  labels:
    app.kubernetes.io/name: triton-0-3g-40gb
    app.kubernetes.io/component: server
    app.kubernetes.io/part-of: migload
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-0-3g-40gb
  template:
    metadata:
      labels:
        app.kubernetes.io/name: triton-0-3g-40gb
        app.kubernetes.io/component: server
        app.kubernetes.io/part-of: migload
    spec:
      enableServiceLinks: false
      nodeSelector:
        nvidia.com/mig.config: migload-split
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
      initContainers:
      - name: stage
        image: migload:0.1.0
        command:
        - python
        - -m
        - migload.serving.deploy.stage
        - /models
        - /staged/triton-0-3g-40gb
        - '{"slice":"3g.40gb","models":["resnet50"],"max_batch":16,"queue_delay":"1ms"}'
        volumeMounts:
        - name: models
          mountPath: /models
        - name: staged
          mountPath: /staged
      containers:
      - name: triton
        image: nvcr.io/nvidia/tritonserver:25.08-py3
        args:
        - tritonserver
        - --model-repository=/staged/triton-0-3g-40gb
        - --model-control-mode=explicit
        - --load-model=resnet50
        - --allow-gpu-metrics=false
        ports:
        - name: http
          containerPort: 8000
        - name: grpc
          containerPort: 8001
        - name: metrics
          containerPort: 8002
        resources:
          limits:
            nvidia.com/mig-3g.40gb: "1"
        volumeMounts:
        - name: models
          mountPath: /models
        - name: staged
          mountPath: /staged
        - name: shm
          mountPath: /dev/shm
        startupProbe:
          httpGet:
            path: /v2/health/ready
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 120
        readinessProbe:
          httpGet:
            path: /v2/health/ready
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 12
        livenessProbe:
          httpGet:
            path: /v2/health/live
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 24
      volumes:
      - name: models
        persistentVolumeClaim:
          claimName: migload-models
          readOnly: true
      - name: shm
        emptyDir:
          medium: Memory
      - name: staged
        emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: triton-0-3g-40gb
  namespace: migload
  labels:
    app.kubernetes.io/name: triton-0-3g-40gb
    app.kubernetes.io/component: server
    app.kubernetes.io/part-of: migload
spec:
  selector:
    app.kubernetes.io/name: triton-0-3g-40gb
  ports:
  - name: http
    port: 8000
    targetPort: http
  - name: grpc
    port: 8001
    targetPort: grpc
  - name: metrics
    port: 8002
    targetPort: metrics
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-1-2g-20gb
  namespace: migload
  labels:
    app.kubernetes.io/name: triton-1-2g-20gb
    app.kubernetes.io/component: server
    app.kubernetes.io/part-of: migload
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-1-2g-20gb
  template:
    metadata:
      labels:
        app.kubernetes.io/name: triton-1-2g-20gb
        app.kubernetes.io/component: server
        app.kubernetes.io/part-of: migload
    spec:
      enableServiceLinks: false
      nodeSelector:
        nvidia.com/mig.config: migload-split
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
      containers:
      - name: triton
        image: nvcr.io/nvidia/tritonserver:25.08-py3
        args:
        - tritonserver
        - --model-repository=/models
        - --model-control-mode=explicit
        - --load-model=distilbert
        - --allow-gpu-metrics=false
        ports:
        - name: http
          containerPort: 8000
        - name: grpc
          containerPort: 8001
        - name: metrics
          containerPort: 8002
        resources:
          limits:
            nvidia.com/mig-2g.20gb: "1"
        volumeMounts:
        - name: models
          mountPath: /models
        - name: shm
          mountPath: /dev/shm
        startupProbe:
          httpGet:
            path: /v2/health/ready
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 120
        readinessProbe:
          httpGet:
            path: /v2/health/ready
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 12
        livenessProbe:
          httpGet:
            path: /v2/health/live
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 24
      volumes:
      - name: models
        persistentVolumeClaim:
          claimName: migload-models
          readOnly: true
      - name: shm
        emptyDir:
          medium: Memory
---
apiVersion: v1
kind: Service
metadata:
  name: triton-1-2g-20gb
  namespace: migload
  labels:
    app.kubernetes.io/name: triton-1-2g-20gb
    app.kubernetes.io/component: server
    app.kubernetes.io/part-of: migload
spec:
  selector:
    app.kubernetes.io/name: triton-1-2g-20gb
  ports:
  - name: http
    port: 8000
    targetPort: http
  - name: grpc
    port: 8001
    targetPort: grpc
  - name: metrics
    port: 8002
    targetPort: metrics
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-2-2g-20gb
  namespace: migload
  labels:
    app.kubernetes.io/name: triton-2-2g-20gb
    app.kubernetes.io/component: server
    app.kubernetes.io/part-of: migload
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-2-2g-20gb
  template:
    metadata:
      labels:
        app.kubernetes.io/name: triton-2-2g-20gb
        app.kubernetes.io/component: server
        app.kubernetes.io/part-of: migload
    spec:
      enableServiceLinks: false
      nodeSelector:
        nvidia.com/mig.config: migload-split
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
      containers:
      - name: triton
        image: nvcr.io/nvidia/tritonserver:25.08-py3
        args:
        - tritonserver
        - --model-repository=/models
        - --model-control-mode=explicit
        - --load-model=distilbert
        - --allow-gpu-metrics=false
        ports:
        - name: http
          containerPort: 8000
        - name: grpc
          containerPort: 8001
        - name: metrics
          containerPort: 8002
        resources:
          limits:
            nvidia.com/mig-2g.20gb: "1"
        volumeMounts:
        - name: models
          mountPath: /models
        - name: shm
          mountPath: /dev/shm
        startupProbe:
          httpGet:
            path: /v2/health/ready
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 120
        readinessProbe:
          httpGet:
            path: /v2/health/ready
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 12
        livenessProbe:
          httpGet:
            path: /v2/health/live
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 24
      volumes:
      - name: models
        persistentVolumeClaim:
          claimName: migload-models
          readOnly: true
      - name: shm
        emptyDir:
          medium: Memory
---
apiVersion: v1
kind: Service
metadata:
  name: triton-2-2g-20gb
  namespace: migload
  labels:
    app.kubernetes.io/name: triton-2-2g-20gb
    app.kubernetes.io/component: server
    app.kubernetes.io/part-of: migload
spec:
  selector:
    app.kubernetes.io/name: triton-2-2g-20gb
  ports:
  - name: http
    port: 8000
    targetPort: http
  - name: grpc
    port: 8001
    targetPort: grpc
  - name: metrics
    port: 8002
    targetPort: metrics

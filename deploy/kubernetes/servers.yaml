apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-resnet50-3g-40gb-472207c0-n0
  namespace: migload
  labels:
    app.kubernetes.io/name: triton-resnet50-3g-40gb-472207c0-n0
    app.kubernetes.io/component: server
    app.kubernetes.io/part-of: migload
spec:
  replicas: 1
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-resnet50-3g-40gb-472207c0-n0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: triton-resnet50-3g-40gb-472207c0-n0
        app.kubernetes.io/component: server
        app.kubernetes.io/part-of: migload
        migload/kind: triton-resnet50-3g-40gb-472207c0
        migload/group: triton-resnet50-3g-40gb-472207c0-0
        migload/serves: model-resnet50
        serves.migload/model-resnet50: "true"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: triton
        args:
        - tritonserver
        - --model-repository=/staged/triton-resnet50-3g-40gb-472207c0
        - --allow-gpu-metrics=false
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
        image: nvcr.io/nvidia/tritonserver:25.08-py3
        ports:
        - name: http
          containerPort: 8000
        - name: grpc
          containerPort: 8001
        - name: metrics
          containerPort: 8002
        resources:
          requests:
            cpu: "1"
            memory: 4Gi
          limits:
            nvidia.com/mig-3g.40gb: "1"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        lifecycle:
          preStop:
            sleep:
              seconds: 40
      nodeSelector:
        migload/fleet: migload
        migload/node: "0"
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
        - /staged/triton-resnet50-3g-40gb-472207c0
        - '{"slice":"3g.40gb","models":["resnet50"],"max_batch":16,"queue_delay":"1ms"}'
        resources:
          requests:
            cpu: 100m
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: models
          mountPath: /models
        - name: staged
          mountPath: /staged
      volumes:
      - name: models
        persistentVolumeClaim:
          claimName: migload-models
          readOnly: true
      - name: staged
        emptyDir: {}
      - name: shm
        emptyDir:
          medium: Memory
      terminationGracePeriodSeconds: 100
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton-distilbert-2g-20gb-fcf5be62-n0
  namespace: migload
  labels:
    app.kubernetes.io/name: triton-distilbert-2g-20gb-fcf5be62-n0
    app.kubernetes.io/component: server
    app.kubernetes.io/part-of: migload
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: triton-distilbert-2g-20gb-fcf5be62-n0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: triton-distilbert-2g-20gb-fcf5be62-n0
        app.kubernetes.io/component: server
        app.kubernetes.io/part-of: migload
        migload/kind: triton-distilbert-2g-20gb-fcf5be62
        migload/group: triton-distilbert-2g-20gb-fcf5be62-0
        migload/serves: model-distilbert
        serves.migload/model-distilbert: "true"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: triton
        args:
        - tritonserver
        - --model-repository=/staged/triton-distilbert-2g-20gb-fcf5be62
        - --allow-gpu-metrics=false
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
        image: nvcr.io/nvidia/tritonserver:25.08-py3
        ports:
        - name: http
          containerPort: 8000
        - name: grpc
          containerPort: 8001
        - name: metrics
          containerPort: 8002
        resources:
          requests:
            cpu: "1"
            memory: 4Gi
          limits:
            nvidia.com/mig-2g.20gb: "1"
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        lifecycle:
          preStop:
            sleep:
              seconds: 40
      nodeSelector:
        migload/fleet: migload
        migload/node: "0"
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
        - /staged/triton-distilbert-2g-20gb-fcf5be62
        - '{"slice":"2g.20gb","models":["distilbert"]}'
        resources:
          requests:
            cpu: 100m
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: models
          mountPath: /models
        - name: staged
          mountPath: /staged
      volumes:
      - name: models
        persistentVolumeClaim:
          claimName: migload-models
          readOnly: true
      - name: staged
        emptyDir: {}
      - name: shm
        emptyDir:
          medium: Memory
      terminationGracePeriodSeconds: 100
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: model-resnet50
  namespace: migload
  labels:
    app.kubernetes.io/name: model-resnet50
    app.kubernetes.io/component: server
    app.kubernetes.io/part-of: migload
spec:
  selector:
    matchLabels:
      migload/serves: model-resnet50
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: model-distilbert
  namespace: migload
  labels:
    app.kubernetes.io/name: model-distilbert
    app.kubernetes.io/component: server
    app.kubernetes.io/part-of: migload
spec:
  selector:
    matchLabels:
      migload/serves: model-distilbert
  maxUnavailable: 2
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: v1
kind: Service
metadata:
  name: triton-distilbert-2g-20gb-fcf5be62-0
  namespace: migload
  labels:
    app.kubernetes.io/name: triton-distilbert-2g-20gb-fcf5be62-0
    app.kubernetes.io/component: router
    app.kubernetes.io/part-of: migload
spec:
  clusterIP: None
  selector:
    migload/group: triton-distilbert-2g-20gb-fcf5be62-0
  ports:
  - name: grpc
    port: 8001
    targetPort: grpc
  - name: http
    port: 8000
    targetPort: http
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: router-model-distilbert
  namespace: migload
  labels:
    app.kubernetes.io/name: router-model-distilbert
    app.kubernetes.io/component: router
    app.kubernetes.io/part-of: migload
data:
  router.conf: |
    # Written by `migload deploy`.
    daemon off;
    pid nginx.pid;
    error_log stderr warn;
    worker_processes 2;
    worker_rlimit_nofile 65536;
    events { worker_connections 16384; }

    http {
      access_log off;
      server_tokens off;
      client_body_temp_path body;
      proxy_temp_path proxy;
      fastcgi_temp_path fastcgi;
      uwsgi_temp_path uwsgi;
      scgi_temp_path scgi;

      # By default nginx refuses a body over 1 MiB, takes 128 requests at once on a connection, and closes it
      # after 1,000. A client would see each of these as a slow or failing server.
      client_max_body_size 0;
      client_body_buffer_size 1m;
      http2_body_preread_size 1m;
      http2_max_concurrent_streams 8192;
      keepalive_requests 1000000000;
      keepalive_time 30d;
      keepalive_timeout 1h;

      # A request that could not be sent goes to the next server. One that was sent is not repeated, since it
      # may be what killed the first. A slow server is not a dead one, so the client's deadline decides.
      grpc_next_upstream error timeout;
      grpc_connect_timeout 1s;
      grpc_read_timeout 1h;
      grpc_send_timeout 1h;
      grpc_buffer_size 64k;
      proxy_next_upstream error timeout;
      proxy_connect_timeout 1s;
      proxy_read_timeout 1h;
      proxy_send_timeout 1h;
      proxy_http_version 1.1;
      proxy_set_header Connection "";
      proxy_buffering off;
      proxy_request_buffering off;

      resolver @DNS@ valid=5s ipv6=off;
      server { listen 0.0.0.0:8009; stub_status; }

      upstream model-distilbert-grpc {
        zone model-distilbert-grpc 516k;
        server triton-distilbert-2g-20gb-fcf5be62-0.@DOMAIN@:8001 weight=1 fail_timeout=2s resolve;
        keepalive 512;
        keepalive_requests 1000000000;
      }
      server {
        listen 0.0.0.0:8001 http2 backlog=4096;
        location ~ "^/(inference\.GRPCInferenceService/(Server(Live|Ready|Metadata)|Model(Ready|Metadata|Config|Infer|StreamInfer))|grpc\.health\.v1\.Health/Check)$" { grpc_pass grpc://model-distilbert-grpc; }
        location / { return 404; }
      }
      upstream model-distilbert-http {
        zone model-distilbert-http 516k;
        server triton-distilbert-2g-20gb-fcf5be62-0.@DOMAIN@:8000 weight=1 fail_timeout=2s resolve;
        keepalive 512;
        keepalive_requests 1000000000;
      }
      server {
        listen 0.0.0.0:8000 backlog=4096;
        location ~ "^/v2(/health/(live|ready)|/models/(?!stats$)[^/]+(/versions/\d+)?(/(ready|config|infer|generate|generate_stream))?)?$" { proxy_pass http://model-distilbert-http; }
        location / { return 404; }
      }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: router-model-distilbert
  namespace: migload
  labels:
    app.kubernetes.io/name: router-model-distilbert
    app.kubernetes.io/component: router
    app.kubernetes.io/part-of: migload
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 25%
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: router-model-distilbert
  template:
    metadata:
      labels:
        app.kubernetes.io/name: router-model-distilbert
        app.kubernetes.io/component: router
        app.kubernetes.io/part-of: migload
      annotations:
        migload/config: "3e565754"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 101
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: nginx
        image: nginx:1.28-alpine
        command:
        - sh
        - -c
        - |
          dns=$$(awk '$$1 == "nameserver" { print ($$2 ~ /:/ ? "[" $$2 "]" : $$2); exit }' /etc/resolv.conf)
          domain=$$(awk '$$1 == "search" { print $$2; exit }' /etc/resolv.conf)
          sed "s/@DNS@/$$dns/; s/@DOMAIN@/$$domain/" /etc/migload/router.conf > /tmp/router.conf
          exec nginx -p /tmp -e stderr -c /tmp/router.conf
        ports:
        - name: grpc
          containerPort: 8001
        - name: http
          containerPort: 8000
        resources:
          requests:
            cpu: 250m
            memory: 512Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: config
          mountPath: /etc/migload
        readinessProbe:
          tcpSocket:
            port: 8009
          timeoutSeconds: 5
          initialDelaySeconds: 2
          periodSeconds: 5
        livenessProbe:
          tcpSocket:
            port: 8009
          timeoutSeconds: 5
          failureThreshold: 6
        lifecycle:
          preStop:
            sleep:
              seconds: 10
      volumes:
      - name: config
        configMap:
          name: router-model-distilbert
      tolerations:
      - key: nvidia.com/gpu
        operator: Exists
        effect: NoSchedule
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: router-model-distilbert
        matchLabelKeys:
        - pod-template-hash
      terminationGracePeriodSeconds: 70
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router-model-distilbert
  namespace: migload
  labels:
    app.kubernetes.io/name: router-model-distilbert
    app.kubernetes.io/component: router
    app.kubernetes.io/part-of: migload
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: router-model-distilbert
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: v1
kind: Service
metadata:
  name: model-distilbert
  namespace: migload
  labels:
    app.kubernetes.io/name: model-distilbert
    app.kubernetes.io/component: address
    app.kubernetes.io/part-of: migload
spec:
  selector:
    app.kubernetes.io/name: router-model-distilbert
  ports:
  - name: grpc
    port: 8001
    targetPort: grpc
  - name: http
    port: 8000
    targetPort: http
---
apiVersion: v1
kind: Service
metadata:
  name: model-resnet50
  namespace: migload
  labels:
    app.kubernetes.io/name: model-resnet50
    app.kubernetes.io/component: address
    app.kubernetes.io/part-of: migload
spec:
  selector:
    serves.migload/model-resnet50: "true"
  ports:
  - name: grpc
    port: 8001
    targetPort: grpc
  - name: http
    port: 8000
    targetPort: http

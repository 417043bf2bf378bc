apiVersion: v1
kind: ConfigMap
metadata:
  name: migload-scenario
  namespace: migload
  labels:
    app.kubernetes.io/name: migload-scenario
    app.kubernetes.io/component: load
    app.kubernetes.io/part-of: migload
data:
  scenario.yaml: |
    format: 1
    warmup: 10s
    timeout: 10s
    seed: 1
    duration: 60s
    workloads:
    - model: resnet50
      name: resnet50
      rate: 300.0
      slo:
        p99: 50ms
        max_errors: 0.01
    - model: distilbert
      name: distilbert
      rate: 400.0
      slo:
        p99: 30ms
        max_errors: 0.01
    endpoints:
    - url: model-distilbert:8001
      name: model-distilbert
      models:
      - distilbert
      behind:
      - url: triton-distilbert-2g-20gb-fcf5be62-0:8001
        slice: 2g.20gb
      - url: triton-distilbert-2g-20gb-fcf5be62-0:8001
        slice: 2g.20gb
    - url: model-resnet50:8001
      name: model-resnet50
      models:
      - resnet50
      slice: 3g.40gb
      weight: 3.0
---
apiVersion: v1
kind: Service
metadata:
  name: migload-master
  namespace: migload
  labels:
    app.kubernetes.io/name: migload-master
    app.kubernetes.io/component: load
    app.kubernetes.io/part-of: migload
spec:
  selector:
    app.kubernetes.io/name: migload-master
  ports:
  - name: locust
    port: 5557
    targetPort: locust
---
apiVersion: batch/v1
kind: Job
metadata:
  name: migload-master
  namespace: migload
  labels:
    app.kubernetes.io/name: migload-master
    app.kubernetes.io/component: load
    app.kubernetes.io/part-of: migload
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: migload-master
        app.kubernetes.io/component: load
        app.kubernetes.io/part-of: migload
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: master
        image: migload:0.1.0
        command:
        - sh
        - -c
        - exec locust -f "$(migload locustfile)" --master --master-bind-host 0.0.0.0 --expect-workers 2 --expect-workers-max-wait
          900 --headless --scenario /scenario/scenario.yaml --out "/results/$HOSTNAME"
        resources:
          requests:
            cpu: "1"
            memory: 1Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        volumeMounts:
        - name: scenario
          mountPath: /scenario
        - name: results
          mountPath: /results
        ports:
        - name: locust
          containerPort: 5557
        env:
        - name: MIGLOAD_WORKER_SECRET
          valueFrom:
            secretKeyRef:
              name: migload-workers
              key: secret
      restartPolicy: Never
      initContainers:
      - name: await-servers
        image: migload:0.1.0
        command:
        - python
        - -c
        - |
          import socket, sys, time
          deadline = time.monotonic() + 1800
          for address in sys.argv[1:]:
              while True:
                  try:
                      socket.create_connection(address.split(":"), 5).close()
                      break
                  except OSError as error:
                      if time.monotonic() > deadline:
                          print(address, "is not ready:", error)
                          sys.exit(3)
                      time.sleep(2)
        - model-resnet50:8001
        - triton-distilbert-2g-20gb-fcf5be62-0:8001
        - model-distilbert:8001
        resources:
          requests:
            cpu: 100m
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
      volumes:
      - name: scenario
        configMap:
          name: migload-scenario
      - name: results
        persistentVolumeClaim:
          claimName: migload-results
---
apiVersion: batch/v1
kind: Job
metadata:
  name: migload-workers
  namespace: migload
  labels:
    app.kubernetes.io/name: migload-workers
    app.kubernetes.io/component: load
    app.kubernetes.io/part-of: migload
spec:
  parallelism: 2
  backoffLimit: 12
  template:
    metadata:
      labels:
        app.kubernetes.io/name: migload-workers
        app.kubernetes.io/component: load
        app.kubernetes.io/part-of: migload
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: worker
        image: migload:0.1.0
        command:
        - sh
        - -c
        - exec locust -f "$(migload locustfile)" --worker --master-host migload-master
        resources:
          requests:
            cpu: "1"
            memory: 1Gi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        env:
        - name: MIGLOAD_WORKER_SECRET
          valueFrom:
            secretKeyRef:
              name: migload-workers
              key: secret
      restartPolicy: OnFailure

# Four nodes of eight GPUs, with the store in a pod of its own. A pod that is replaced joins the
# live job; after a preemption all are replaced, and the job resumes. Needs Kubernetes 1.33 or later.
#
# Before `kubectl apply -f`, name an image that has ntp, a ReadWriteMany claim for run.dir, your
# cluster's RDMA resource and Prometheus's namespace, and fit the CPUs and memory to your nodes.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ntp-store
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: ntp, role: store}
  template:
    metadata:
      labels: {app: ntp, role: store}
    spec:
      containers:
        - name: store
          image: registry.example.com/ntp:0.1.0
          command: [ntp, store, --host=0.0.0.0, --port=29600]
          ports: [{containerPort: 29600}]
          readinessProbe:
            tcpSocket: {port: 29600}
          resources:
            requests: {cpu: "2", memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: ntp-store
spec:
  clusterIP: None
  selector: {app: ntp, role: store}
  ports: [{port: 29600}]
---
# The store and the collectives have no authentication, so only the job's pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ntp
spec:
  podSelector:
    matchLabels: {app: ntp}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: ntp}
    - from:  # Prometheus, for the metrics alone
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9470}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ntp-train
spec:
  completionMode: Indexed
  completions: 4  # and parallelism: layout.replicas x layout.stages
  parallelism: 4
  backoffLimitPerIndex: 1000  # an evicted pod preempts the whole job, so all the others fail too
  successPolicy:
    rules: [{succeededCount: 1}]  # the job may finish while a node is out
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels: {app: ntp, role: node}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 260
      shareProcessNamespace: true  # as process 1, ntp would miss a SIGTERM while it starts
      containers:
        - name: node
          image: registry.example.com/ntp:0.1.0
          command: [ntp, train]  # without torchrun, whose version 2.11 kills it 30 s into a save
          args:
            - layout.replicas=4
            - layout.stages=1  # a pod is one stage of one replica
            - layout.tp=8
            - run.dir=/runs/mine
            - preemption.grace_s=240
            - cluster.store=ntp-store:29600
            - cluster.node=$(NODE)
            - cluster.workers=8
            - prometheus.host=0.0.0.0
            - prometheus.port=9470
          ports: [{name: metrics, containerPort: 9470}]
          env:
            - {name: OMP_NUM_THREADS, value: "1"}
            - name: NODE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          securityContext:
            capabilities:
              add:
                - IPC_LOCK  # to pin memory for RDMA
                - SYS_NICE  # for NCCL's cuMem host allocations, without which an abort waits for peers
          resources:
            requests: {cpu: "64", memory: 1Ti}
            limits:
              memory: 1Ti  # snapshots count against it: twice the state of the node's workers
              nvidia.com/gpu: 8
              rdma/rdma_shared_device_a: 1  # without one, NCCL falls back to TCP
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: snapshots, mountPath: /dev/shm}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: ntp-runs}
        - name: snapshots
          emptyDir: {medium: Memory}

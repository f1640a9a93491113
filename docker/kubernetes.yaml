# Two nodes of eight GPUs. Put in your own image, with /opt/hushring copied into it, and then:
#
#   hushring keygen | kubectl create secret generic train-key --from-file=job.key=/dev/stdin
#   kubectl apply -f docker/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000 # the key stays root's, and this group may read it
      containers:
        - name: train
          image: your-training-image
          command: [/opt/hushring/bin/hushring, run, --]
          args:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - train.py
          env:
            - {name: HUSHRING_KEY_FILE, value: /run/hushring/job.key}
            - {name: NCCL_SOCKET_IFNAME, value: eth0}
            - name: HUSHRING_JOB
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}}
          # Capabilities do not reach a user other than root, so IPC_LOCK would not help. For RDMA, the nodes' container
          # runtime needs LimitMEMLOCK=infinity.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits:
              nvidia.com/gpu: "8"
              rdma/rdma_shared_device_a: "1" # as your RDMA device plugin names it; leave it out for TCP
          volumeMounts:
            - {name: key, mountPath: /run/hushring, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: key
          secret: {secretName: train-key, defaultMode: 288} # 0440
        - name: shm
          emptyDir: {medium: Memory}

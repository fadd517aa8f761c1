# Two pods of two GPUs each, under Kubeflow Trainer v2. docs/clusters.md says what to fill in.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: abreast
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}  # this is what sets the PET_ variables
  template:
    spec:
      failurePolicy:
        maxRestarts: 3
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 10
              template:
                metadata:
                  annotations:
                    sidecar.istio.io/inject: "false"
                  labels:
                    sidecar.istio.io/inject: "false"
                spec:
                  restartPolicy: OnFailure
                  terminationGracePeriodSeconds: 120  # to finish a step, and save
                  containers:
                    - name: node
                      image: abreast
                      env:
                        - {name: ABREAST_TOKEN_FILE, value: /run/secrets/abreast/token}
                        - name: XDG_STATE_HOME  # so that the next pod remembers a failed link
                          value: /data/state
                      volumeMounts:
                        - {name: data, mountPath: /data}
                        - {name: secret, mountPath: /run/secrets/abreast, readOnly: true}
                        - {name: shared-memory, mountPath: /dev/shm}
                  volumes:
                    - name: data
                      persistentVolumeClaim: {claimName: abreast-data}
                    - name: secret
                      secret: {secretName: abreast}
                    - name: shared-memory
                      emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: abreast
spec:
  runtimeRef: {kind: TrainingRuntime, name: abreast}
  trainer:
    numNodes: 2
    command: [abreast, train, model.keras, --x, x.npy, --y, y.npy, --out, run]
    args: [--epochs, "10", --batch-size, "1024"]
    resourcesPerNode:
      requests: {cpu: "4", memory: 16Gi}
      limits: {nvidia.com/gpu: 2}

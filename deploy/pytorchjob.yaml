# Two pods of two GPUs each. docs/clusters.md says what to fill in.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: abreast
spec:
  nprocPerNode: auto  # a worker for each GPU; a number is a limit
  runPolicy:
    backoffLimit: 10
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      # ExitCode would not restart after status 4, which is how a lost host or chief ends.
      restartPolicy: OnFailure
      template: &pod
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
          labels:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 120  # to finish a step, and save
          containers:
            - name: pytorch  # the operator insists on this name
              image: abreast
              command: [abreast, train, model.keras, --x, x.npy, --y, y.npy, --out, run]
              args: [--epochs, "10", --batch-size, "1024"]
              env:
                - {name: ABREAST_TOKEN_FILE, value: /run/secrets/abreast/token}
                - name: XDG_STATE_HOME  # so that a failed link is remembered by the next pod
                  value: /data/state
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {nvidia.com/gpu: 2}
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
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod

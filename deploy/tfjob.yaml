# A chief and two workers, each with a GPU. docs/clusters.md says what to fill in.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: abreast
spec:
  runPolicy:
    backoffLimit: 10
  tfReplicaSpecs:
    Chief:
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
            - name: tensorflow  # under any other name it gets no TF_CONFIG
              image: abreast
              command: [abreast, train, model.keras, --x, x.npy, --y, y.npy, --out, run]
              args: [--epochs, "10", --batch-size, "1024"]
              env:
                - {name: ABREAST_TOKEN_FILE, value: /run/secrets/abreast/token}
                - name: XDG_STATE_HOME  # so that a failed link is remembered by the next pod
                  value: /data/state
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {nvidia.com/gpu: 1}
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
      replicas: 2
      restartPolicy: OnFailure
      template: *pod

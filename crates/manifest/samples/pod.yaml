# A pod with an init container, a sidecar, a probe and a hook.
apiVersion: v1
kind: Pod
metadata:
  name: clock
  labels:
    app: clock
spec:
  terminationGracePeriodSeconds: 5
  initContainers:
    - name: prepare
      image: host
      command: [sh, -c, "echo started > /shared/log"]
      volumeMounts: &mounts
        - name: shared
          mountPath: /shared
    - name: follow
      image: host
      restartPolicy: Always
      command: [sh, -c, "trap exit TERM; tail -f /shared/log & wait"]
      volumeMounts: *mounts
  containers:
    - name: tick
      image: host
      command:
        - sh
        - -c
        - |
          trap exit TERM
          touch /shared/ready
          while sleep 1; do echo "$POD: `date`" >> /shared/log; done
      env:
        - name: POD
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
      resources:
        limits:
          cpu: 500m
          memory: 64Mi
      readinessProbe:
        exec:
          command: [test, -e, /shared/ready]
        periodSeconds: 1
      lifecycle:
        preStop:
          exec:
            command: [sh, -c, "echo stopping >> /shared/log"]
      volumeMounts: *mounts
  volumes:
    - name: shared
      emptyDir: {}

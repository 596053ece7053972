# A sandbox with no network, a workspace of its own and an end.
apiVersion: cubelet.dev/v1alpha1
kind: Sandbox
metadata:
  name: scratch
spec:
  shutdownTime: 2099-01-01T00:00:00Z
  shutdownPolicy: Delete
  progressDeadlineSeconds: 60
  network:
    mode: None
  podTemplate:
    metadata:
      labels:
        app: scratch
    spec:
      containers:
        - name: shell
          image: host
          command: [sleep, "86400"]
          init: true
          workingDir: /workspace
          volumeMounts:
            - name: workspace
              mountPath: /workspace
  volumeClaimTemplates:
    - metadata:
        name: workspace
      spec:
        resources:
          requests:
            storage: 1Gi

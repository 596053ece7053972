# Keeps sandboxes of the E2B template `base` ready. Apply it in the namespace of the key:
#   sudo cubelet apply -f templates/base.yaml
apiVersion: cubelet.dev/v1alpha1
kind: SandboxSet
metadata:
  name: base
spec:
  replicas: 4
  template:
    spec:
      restartPolicy: OnFailure
      expandVariables: false
      terminationGracePeriodSeconds: 0
      securityContext:
        # The group to which the host image gives sudo.
        supplementalGroups: [27]
      containers:
        - name: main
          image: host
          stayUp: true
          keepFiles: true
          # A claim adds the limit on CPU. Here it would also be a request, and reserve that much.
          resources:
            limits: {memory: 1Gi}
            requests: {memory: 0}
          env:
            - name: PATH
              value: /home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
            - {name: PIP_BREAK_SYSTEM_PACKAGES, value: "1"}
            - {name: NPM_CONFIG_PREFIX, value: /home/user/.local}

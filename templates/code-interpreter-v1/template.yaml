# The template that E2B's code interpreter SDKs ask for. `build` fills in the words between @ signs.
apiVersion: cubelet.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: code-interpreter-v1
spec:
  setup:
    - mkdir -p /opt/interpreter && echo @FILES@ | base64 -d | tar -xzC /opt/interpreter
    - sh /opt/interpreter/setup.sh
  warmStart: true
  podTemplate:
    spec:
      restartPolicy: OnFailure
      expandVariables: false
      terminationGracePeriodSeconds: 0
      securityContext:
        # The group to which the host image gives sudo.
        supplementalGroups: [27]
      containers:
        - name: main
          image: "@IMAGE@"
          # Code that kills every Python must not take the sandbox's other commands with it.
          command:
            - sh
            - -c
            - while :; do /opt/interpreter/venv/bin/python -Im cubelet_interpreter; sleep 1; done
          stayUp: true
          keepFiles: true
          user: user
          workingDir: /home/user
          env:
            - name: PATH
              value: /opt/interpreter/venv/bin:/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
          readinessProbe:
            exec:
              command: [bash, -c, ": </dev/tcp/127.0.0.1/49999"]

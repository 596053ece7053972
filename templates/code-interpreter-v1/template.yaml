# The template that E2B's code interpreter SDKs ask for. `build` fills in the words between @ signs.
apiVersion: cubelet.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: code-interpreter-v1
spec:
  setup:
    - mkdir -p /opt/interpreter && echo @FILES@ | base64 -d | tar -xzC /opt/interpreter
    - sh /opt/interpreter/setup.sh
  podTemplate:
    spec:
      containers:
        - name: main
          image: "@IMAGE@"
          command: [/opt/interpreter/venv/bin/python, -I, -m, cubelet_interpreter]
          user: user
          workingDir: /home/user
          env:
            - name: PATH
              value: /opt/interpreter/venv/bin:/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
          readinessProbe:
            exec:
              command: [bash, -c, ": </dev/tcp/127.0.0.1/49999"]

# Two replicas that read a ConfigMap and a Secret. Change the template to see a rollout.
apiVersion: v1
kind: ConfigMap
metadata:
  name: greeter
data:
  GREETING: hello
---
apiVersion: v1
kind: Secret
metadata:
  name: greeter
stringData:
  token: not-a-real-token
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: greeter
spec:
  replicas: 2
  selector:
    matchLabels:
      app: greeter
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 50%
  template:
    metadata:
      labels:
        app: greeter
    spec:
      containers:
        - name: greeter
          image: host
          command: [sh, -c, "echo $(GREETING); trap exit TERM; sleep 86400 & wait"]
          envFrom:
            - configMapRef:
                name: greeter
          readinessProbe:
            exec:
              command: [test, -s, /credentials/token]
            periodSeconds: 1
          volumeMounts:
            - name: credentials
              mountPath: /credentials
              readOnly: true
      volumes:
        - name: credentials
          secret:
            secretName: greeter
            defaultMode: 0400

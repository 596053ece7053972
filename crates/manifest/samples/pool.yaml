# A site that is built once, two warm sandboxes that serve it, and a claim that takes one.
apiVersion: cubelet.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: site
spec:
  image: host
  setup:
    - mkdir -p /srv/site && echo hello > /srv/site/index.html
  start: cd /srv/site && exec python3 -m http.server 8000
  ready: python3 -c 'import socket; socket.create_connection(("127.0.0.1", 8000))'
---
apiVersion: cubelet.dev/v1alpha1
kind: SandboxSet
metadata:
  name: pool
spec:
  replicas: 2
  templateName: site
---
apiVersion: cubelet.dev/v1alpha1
kind: SandboxClaim
metadata:
  name: job
spec:
  setName: pool
  claimTimeout: 1m30s
  env:
    JOB: "17"

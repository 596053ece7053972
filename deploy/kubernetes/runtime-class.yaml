# A pod with `runtimeClassName: cubelet` goes to a Cubelet node, past its taint.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: cubelet
handler: builtin
scheduling:
  nodeSelector:
    cubelet.dev/sandbox: "true"
  tolerations:
    - {key: cubelet.dev/sandbox, operator: Exists, effect: NoSchedule}

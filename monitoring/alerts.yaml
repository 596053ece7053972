# Prometheus alert rules. They expect the scrape job to be called "cubelet".
groups:
  - name: cubelet
    rules:
      - alert: CubeletDown
        expr: up{job="cubelet"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Cubelet on {{ $labels.instance }} does not answer. Its sandboxes run unattended.
      - alert: CubeletCreationsFail
        expr: |
          sum by (instance) (rate(sandbox_creation_total{result="failure"}[10m]))
            / sum by (instance) (rate(sandbox_creation_total[10m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of new sandboxes fail on {{ $labels.instance }}. See `cubelet events -A`.
      - alert: CubeletClaimsFail
        expr: |
          sum by (instance) (rate(sandbox_claim_total{result="failure"}[10m]))
            / sum by (instance) (rate(sandbox_claim_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of claims fail on {{ $labels.instance }}.
      - alert: CubeletSetIsEmpty
        expr: |
          sandboxset_replicas{state="available"} == 0
            and ignoring (state) sandboxset_replicas{state="desired"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Set {{ $labels.namespace }}/{{ $labels.name }} has no ready member.
      - alert: CubeletSandboxIsStuck
        expr: sandbox_status_abnormal == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Sandbox {{ $labels.namespace }}/{{ $labels.name }}: {{ $labels.type }}."
      - alert: CubeletRuntimeDoesNotAnswer
        expr: cubelet_sandboxes{state="unknown"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The state of {{ $value }} sandboxes on {{ $labels.instance }} is unknown.
      - alert: CubeletNodeIsUnderPressure
        expr: cubelet_node_pressure == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is short of {{ $labels.signal }}, and refuses new sandboxes."
      - alert: CubeletCleanupFails
        expr: sum by (instance, kind) (increase(cubelet_gc_failures_total[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to remove a {{ $labels.kind }}."

# For `promtool test rules`. On the node "sick" every alert fires, and on "well" none.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="cubelet", instance="sick"}', values: 0x60}
      - {series: 'up{job="cubelet", instance="well"}', values: 1x60}
      - {series: 'sandbox_creation_total{instance="sick", result="success"}', values: 0+7x60}
      - {series: 'sandbox_creation_total{instance="sick", result="failure"}', values: 0+3x60}
      - {series: 'sandbox_creation_total{instance="well", result="success"}', values: 0+9x60}
      - {series: 'sandbox_creation_total{instance="well", result="failure"}', values: 0+1x60}
      - {series: 'sandbox_claim_total{instance="sick", result="failure"}', values: 0+1x60}
      - {series: 'sandbox_claim_total{instance="well", result="success"}', values: 0+99x60}
      - {series: 'sandbox_claim_total{instance="well", result="failure"}', values: 0+1x60}
      - {series: 'sandboxset_replicas{instance="sick", name="a", state="desired"}', values: 4x60}
      - {series: 'sandboxset_replicas{instance="sick", name="a", state="available"}', values: 0x60}
      - {series: 'sandboxset_replicas{instance="well", name="a", state="desired"}', values: 0x60}
      - {series: 'sandboxset_replicas{instance="well", name="a", state="available"}', values: 0x60}
      - {series: 'sandbox_status_abnormal{instance="sick", type="pause_incomplete"}', values: 1x60}
      - {series: 'cubelet_sandboxes{instance="sick", state="unknown"}', values: 2x60}
      - {series: 'cubelet_sandboxes{instance="well", state="unknown"}', values: 0x60}
      - {series: 'cubelet_node_pressure{instance="sick", signal="nodefs.available"}', values: 1x60}
      - {series: 'cubelet_node_pressure{instance="well", signal="nodefs.available"}', values: 0x60}
      - {series: 'cubelet_gc_failures_total{instance="sick", kind="image"}', values: 0+1x60}
      - {series: 'cubelet_gc_failures_total{instance="well", kind="image"}', values: 3x60}
    promql_expr_test:
      - expr: count by (instance) (count by (instance, alertname) (ALERTS{alertstate="firing"}))
        eval_time: 50m
        exp_samples:
          - {labels: '{instance="sick"}', value: 8}

# docs/operations.md says what to do about each alert. Set the latency limits to your own targets.
groups:
  - name: headrace
    rules:
      - record: model_name:headrace_calls:rate5m
        expr: |
          sum by (model_name) (rate(headrace_request_success_total[5m]))
          + sum by (model_name) (rate(headrace_request_failure_total[5m]))

      - alert: HeadraceNoReplicaReady
        # A replica that cannot be scraped has no series, so the models of the last hour are recalled.
        expr: |
          group by (model_name) (last_over_time(headrace_ready[1h]))
            unless group by (model_name) (headrace_ready == 1)
            unless group by (model_name) (headrace_server_state{state="asleep"} == 1)
          or absent_over_time(headrace_ready[1h])
        for: 2m
        labels: { severity: page }
        annotations:
          summary: No replica serves {{ or $labels.model_name "any model" }}.

      - alert: HeadraceErrors
        expr: |
          sum by (model_name) (rate(headrace_request_failure_total{status=~"INTERNAL|UNAVAILABLE"}[5m]))
          / model_name:headrace_calls:rate5m > 0.01
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.model_name }} fail."

      - alert: HeadraceOverloaded
        expr: |
          sum by (model_name) (rate(headrace_request_failure_total{status="RESOURCE_EXHAUSTED"}[5m]))
          / model_name:headrace_calls:rate5m > 0.05
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.model_name }} are refused."

      - alert: HeadraceReplicaDown
        expr: up{job="headrace"} == 0
        for: 2m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: HeadraceReplicaNotReady
        # A trainer puts its replicas to sleep on purpose.
        expr: headrace_ready == 0 unless ignoring (state) headrace_server_state{state="asleep"} == 1
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} has been loading, draining or without weights for 15 minutes."

      - alert: HeadraceRestarting
        expr: changes(process_start_time_seconds{job="headrace"}[30m]) >= 3
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in 30 minutes."

      - alert: HeadraceSlowFirstToken
        expr: |
          histogram_quantile(0.99,
            sum by (model_name, le) (rate(headrace_time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: The p99 time to first token of {{ $labels.model_name }} is above 5 s.

      - alert: HeadraceSlowTokens
        expr: |
          histogram_quantile(0.99,
            sum by (model_name, le) (rate(headrace_inter_token_latency_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: The p99 time between tokens of {{ $labels.model_name }} is above 250 ms.

      - alert: HeadracePreempting
        expr: |
          sum by (model_name, instance) (rate(headrace_num_preemptions_total[5m]))
          / sum by (model_name, instance) (rate(headrace_request_success_total[5m])) > 0.05
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: The KV pool of {{ $labels.instance }} is too small for its load.

      - alert: HeadraceGpuThrottled
        # Not sw_power_cap: a busy card sits at its power limit by design.
        expr: avg_over_time(headrace_gpu_throttled{reason=~"hw_.*|sw_thermal"}[5m]) > 0.25
        for: 5m
        labels: { severity: ticket }
        annotations:
          summary: The GPU of {{ $labels.instance }} is slowed by {{ $labels.reason }}.

      - alert: HeadraceGpuHot
        expr: headrace_gpu_temperature_celsius > 85
        for: 10m
        labels: { severity: ticket }
        annotations:
          summary: The GPU of {{ $labels.instance }} is at {{ $value }} °C.

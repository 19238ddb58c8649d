# Each case is healthy for 20 minutes, when nothing may fire, and then goes wrong.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: the only replica vanishes
    interval: 1m
    input_series:
      - series: 'headrace_ready{model_name="m",instance="a"}'
        values: 1x20 stale
      - series: 'up{job="headrace",instance="a"}'
        values: 1x20 0x40
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="HeadraceNoReplicaReady"}', value: 1 }
          - { labels: '{alertname="HeadraceReplicaDown"}', value: 1 }

  - name: one of two replicas keeps restarting and never gets ready
    interval: 1m
    input_series:
      - series: 'headrace_ready{model_name="m",instance="a"}'
        values: 1x60
      - series: 'headrace_ready{model_name="m",instance="b"}'
        values: 1x20 0x40
      - series: 'process_start_time_seconds{job="headrace",instance="b"}'
        values: 5x20 6+1x40
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="HeadraceReplicaNotReady"}', value: 1 }
          - { labels: '{alertname="HeadraceRestarting"}', value: 1 }

  - name: the only replica sleeps, and then wakes without weights
    interval: 1m
    input_series:
      - series: 'headrace_ready{model_name="m",instance="a"}'
        values: 0x60
      - series: 'headrace_server_state{model_name="m",instance="a",state="asleep"}'
        values: 1x20 0x40
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="HeadraceNoReplicaReady"}', value: 1 }
          - { labels: '{alertname="HeadraceReplicaNotReady"}', value: 1 }

  - name: calls fail, but callers' own mistakes do not count
    interval: 1m
    input_series:
      - series: 'headrace_ready{model_name="m",instance="a"}'
        values: 1x60
      - series: 'headrace_request_success_total{model_name="m",instance="a"}'
        values: 0+100x60
      - series: 'headrace_request_failure_total{model_name="m",instance="a",status="INVALID_ARGUMENT"}'
        values: 0+50x60
      - series: 'headrace_request_failure_total{model_name="m",instance="a",status="UNAVAILABLE"}'
        values: 0+1x20 25+5x40
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="HeadraceErrors"}', value: 1 }

  - name: overload
    interval: 1m
    input_series:
      - series: 'headrace_ready{model_name="m",instance="a"}'
        values: 1x60
      - series: 'headrace_request_success_total{model_name="m",instance="a"}'
        values: 0+100x60
      - series: 'headrace_request_failure_total{model_name="m",instance="a",status="RESOURCE_EXHAUSTED"}'
        values: 0+3x20 80+20x40
      - series: 'headrace_num_preemptions_total{model_name="m",instance="a"}'
        values: 0+3x20 80+20x40
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="HeadraceOverloaded"}', value: 1 }
          - { labels: '{alertname="HeadracePreempting"}', value: 1 }

  - name: slow answers
    interval: 1m
    input_series:
      - series: 'headrace_ready{model_name="m",instance="a"}'
        values: 1x60
      - series: 'headrace_time_to_first_token_seconds_bucket{model_name="m",instance="a",le="1"}'
        values: 0+100x20 2050+50x40
      - series: 'headrace_time_to_first_token_seconds_bucket{model_name="m",instance="a",le="10"}'
        values: 0+100x60
      - series: 'headrace_time_to_first_token_seconds_bucket{model_name="m",instance="a",le="+Inf"}'
        values: 0+100x60
      - series: 'headrace_inter_token_latency_seconds_bucket{model_name="m",instance="a",le="0.1"}'
        values: 0+100x20 2050+50x40
      - series: 'headrace_inter_token_latency_seconds_bucket{model_name="m",instance="a",le="1"}'
        values: 0+100x60
      - series: 'headrace_inter_token_latency_seconds_bucket{model_name="m",instance="a",le="+Inf"}'
        values: 0+100x60
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="HeadraceSlowFirstToken"}', value: 1 }
          - { labels: '{alertname="HeadraceSlowTokens"}', value: 1 }

  - name: a card at its power limit overheats
    interval: 1m
    input_series:
      - series: 'headrace_ready{model_name="m",instance="a"}'
        values: 1x60
      - series: 'headrace_gpu_throttled{model_name="m",instance="a",reason="sw_power_cap"}'
        values: 1x60
      - series: 'headrace_gpu_throttled{model_name="m",instance="a",reason="hw_thermal"}'
        values: 0x20 1x40
      - series: 'headrace_gpu_temperature_celsius{model_name="m",instance="a"}'
        values: 70x20 90x40
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="HeadraceGpuThrottled"}', value: 1 }
          - { labels: '{alertname="HeadraceGpuHot"}', value: 1 }

rule_files: [alerts.yml]
tests:
  - input_series:
      - { series: 'shaper_interface_attached{interface="eth0"}', values: "1x20 0x20" }
      - { series: 'shaper_packets_total{rule="dns", verdict="passed"}', values: "0+100x40" }
      - { series: 'shaper_packets_total{rule="dns", verdict="dropped", reason="overflow"}', values: "0x20 0+900x20" }
      - { series: 'shaper_pool_overload_ratio{pool="uplink"}', values: "0.5x20 0.9x20" }
      - { series: shaper_flow_table_evictions_total, values: "0x20 0+5x20" }
      - { series: shaper_reload_failures_total, values: "0x30 1x10" }
    promql_expr_test:
      - { expr: 'count(ALERTS{alertstate="firing"})', eval_time: 19m, exp_samples: [] }
      - { expr: 'count(ALERTS{alertstate="firing"})', eval_time: 38m, exp_samples: [{ labels: "{}", value: 5 }] }

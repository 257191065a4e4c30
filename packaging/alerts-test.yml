rule_files: [alerts.yml]
tests:
  # All is well for 20 minutes, and then nothing is.
  - interval: 1m
    input_series:
      - { series: 'shaper_interface_attached{interface="eth0"}', values: "1x20 0x20" }
      - { series: 'shaper_packets_total{rule="dns", verdict="passed"}', values: "0+100x40" }
      - { series: 'shaper_packets_total{rule="dns", verdict="dropped", reason="overflow"}', values: "0x20 0+900x20" }
      - { series: 'shaper_pool_overload_ratio{pool="uplink"}', values: "0.5x20 0.9x20" }
      - { series: shaper_flow_table_evictions_total, values: "0x20 0+5x20" }
      - { series: shaper_reload_refused, values: "0x30 1x10" }
      - { series: 'shaper_fleet_connected{purpose="commands"}', values: "1x20 0x20" }
      - { series: shaper_not_restored, values: "0x20 2x20" }
      - { series: shaper_quota_save_failing, values: "0x40" }
      - { series: shaper_history_save_failing, values: "0x20 1x20" }
      - { series: 'shaper_pool_limit_bytes_per_second{pool="town", direction="download"}', values: "100x40" }
      - { series: 'shaper_pool_bytes_total{pool="town", direction="download", verdict="passed"}', values: "0+3000x20 66000+6000x19" }
      - { series: 'shaper_attack_active{pool="server"}', values: "0x20 1x20" }
      - { series: shaper_clamping_one_way, values: "0x40" }
      - { series: shaper_connection_table_full, values: "0x20 1x20" }
    alert_rule_test:
      - { eval_time: 19m, alertname: ShaperCannotClamp }
      - { eval_time: 19m, alertname: ShaperUnderAttack }
      - { eval_time: 19m, alertname: ShaperCannotSave }
      - { eval_time: 19m, alertname: ShaperNotRestored }
      - { eval_time: 19m, alertname: ShaperPoolNearlyFull }
      - { eval_time: 19m, alertname: ShaperInterfaceNotLimited }
      - { eval_time: 19m, alertname: ShaperDropsMostPackets }
      - { eval_time: 19m, alertname: ShaperPoolOverloaded }
      - { eval_time: 19m, alertname: ShaperTableFull }
      - { eval_time: 19m, alertname: ShaperReloadFailed }
      - { eval_time: 19m, alertname: ShaperCutOffFromFleet }
      - eval_time: 38m
        alertname: ShaperInterfaceNotLimited
        exp_alerts:
          - exp_labels: { interface: eth0 }
            exp_annotations: { summary: eth0 is not limited as the policy says; see shaper status }
      - eval_time: 38m
        alertname: ShaperDropsMostPackets
        exp_alerts:
          - exp_labels: { rule: dns }
            exp_annotations: { summary: dns drops more than it passes; see shaper flows }
      - eval_time: 38m
        alertname: ShaperPoolOverloaded
        exp_alerts:
          - exp_labels: { pool: uplink }
            exp_annotations: { summary: Pool uplink sheds normal traffic }
      - eval_time: 38m
        alertname: ShaperTableFull
        exp_alerts:
          - exp_annotations: { summary: "A table is full; raise max_flows or max_quota_keys, or see shaper bans" }
      - eval_time: 38m
        alertname: ShaperCannotClamp
        exp_alerts:
          - exp_annotations: { summary: TCP is policed and not clamped; see shaper status }
      - eval_time: 38m
        alertname: ShaperReloadFailed
        exp_alerts:
          - exp_annotations: { summary: "A new policy was refused, and the old one is in force" }
      - eval_time: 38m
        alertname: ShaperCutOffFromFleet
        exp_alerts:
          - exp_labels: { purpose: commands }
            exp_annotations: { summary: The connection for commands is down; see shaper status }
      - eval_time: 38m
        alertname: ShaperNotRestored
        exp_alerts:
          - exp_annotations: { summary: "Saved data could not be read, and is missing; see shaper status" }
      - eval_time: 38m
        alertname: ShaperCannotSave
        exp_alerts:
          - exp_annotations: { summary: Something cannot be saved; see shaper status }
      - eval_time: 38m
        alertname: ShaperPoolNearlyFull
        exp_alerts:
          - exp_labels: { pool: town, direction: download }
            exp_annotations: { summary: Pool town is above 90% of its download rate }
      - eval_time: 38m
        alertname: ShaperUnderAttack
        exp_alerts:
          - exp_labels: { pool: server }
            exp_annotations: { summary: Pool server is flooded; see shaper attacks }

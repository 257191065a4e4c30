groups:
  - name: shaper
    rules:
      - alert: ShaperInterfaceNotLimited
        expr: shaper_interface_attached == 0
        for: 1m
        annotations:
          summary: "{{ $labels.interface }} is not limited as the policy says; see shaper status"
      - alert: ShaperDropsMostPackets
        expr: >
          sum by (instance, rule) (rate(shaper_packets_total{verdict="dropped", reason!="denied"}[5m]))
          > sum by (instance, rule) (rate(shaper_packets_total{verdict="passed"}[5m]))
        for: 5m
        annotations:
          summary: "{{ $labels.rule }} drops more than it passes; see shaper flows"
      - alert: ShaperPoolOverloaded
        expr: shaper_pool_overload_ratio > 0.8
        for: 5m
        annotations:
          summary: "Pool {{ $labels.pool }} sheds normal traffic"
      - alert: ShaperTableFull
        expr: >
          rate(shaper_flow_table_evictions_total[5m]) > 0
          or rate(shaper_quota_untracked_packets_total[5m]) > 0 or shaper_ban_table_full == 1
        for: 5m
        annotations:
          summary: "A table is full; raise max_flows or max_quota_keys, or see shaper bans"
      - alert: ShaperCannotClamp
        expr: shaper_clamping_one_way == 1 or shaper_connection_table_full == 1
        for: 5m
        annotations:
          summary: "TCP is policed and not clamped; see shaper status"
      - alert: ShaperReloadFailed
        expr: shaper_reload_refused == 1
        annotations:
          summary: "A new policy was refused, and the old one is in force"
      - alert: ShaperCutOffFromFleet
        expr: shaper_fleet_connected == 0
        for: 5m
        annotations:
          summary: "The connection for {{ $labels.purpose }} is down; see shaper status"
      - alert: ShaperCannotSave
        expr: shaper_quota_save_failing == 1 or shaper_ban_save_failing == 1 or shaper_history_save_failing == 1 or shaper_attack_save_failing == 1 or shaper_policy_save_failing == 1 or shaper_changes_save_failing == 1 or shaper_tokens_save_failing == 1
        for: 5m
        annotations:
          summary: "Something cannot be saved; see shaper status"
      - alert: ShaperNotRestored
        expr: shaper_not_restored > 0
        annotations:
          summary: "Saved data could not be read, and is missing; see shaper status"
      - alert: ShaperPoolNearlyFull
        expr: >
          rate(shaper_pool_bytes_total{verdict="passed"}[5m])
          / ignoring (verdict) shaper_pool_limit_bytes_per_second > 0.9
        for: 10m
        annotations:
          summary: "Pool {{ $labels.pool }} is above 90% of its {{ $labels.direction }} rate"
      - alert: ShaperUnderAttack
        expr: shaper_attack_active == 1
        for: 1m
        annotations:
          summary: "Pool {{ $labels.pool }} is flooded; see shaper attacks"

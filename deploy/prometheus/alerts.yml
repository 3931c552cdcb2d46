groups:
  - name: aginfer
    rules:
      - alert: AginferDaemonDown
        expr: up{job="aginfer"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer."
          description: After exit status 78 it is not restarted, and its last log line names the setting at fault.

      - alert: AginferDaemonRestarting
        expr: changes(process_start_time_seconds{job="aginfer"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} keeps restarting."
          description: Look for sglang_sustained_unreachable in its log, and for a dump in its dump folder.

      - alert: AginferEngineUnreachable
        expr: aginfer_engine_up == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The daemon at {{ $labels.instance }} cannot read its engine's state."
          description: The gate is open. Run `aginfer doctor --engine-url URL`, and read the engine's log.

      - alert: AginferOutboundStuck
        expr: aginfer_outbound_oldest_age_seconds > 60 and aginfer_outbound_consecutive_failures >= 10
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The engine behind {{ $labels.instance }} takes no orders."
          description: If this goes on, the daemon exits. Restarting the daemon does not cure a hung engine.

      - alert: AginferTurnsFailing
        expr: |
          sum without (outcome) (rate(aginfer_turns_total{outcome="unserved"}[5m]))
            / sum without (outcome) (rate(aginfer_turns_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of turns at {{ $labels.instance }} are not served."
          description: They failed, were refused, or their clients left. Unstreamed clients need a timeout above the wait.

      - alert: AginferOverloaded
        expr: avg_over_time(aginfer_load[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The load at {{ $labels.instance }} is {{ $value | printf "%.1f" }} times what it can carry.'
          description: Waits stretch past their targets. Add a replica, a disk tier or --hicache-size, or run fewer agents.

      - alert: AginferCacheThrashing
        expr: rate(aginfer_recomputed_tokens_total[10m]) / rate(aginfer_prompt_tokens_total[10m]) > 0.3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of prompt tokens at {{ $labels.instance }} are computed again."
          description: KV is evicted before its program returns. Check that the mode is active, or add memory.

      - alert: AginferMigrationsFailing
        expr: sum without (outcome, reason) (increase(aginfer_migrations_total{outcome="failed"}[10m])) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Copies between tiers fail at {{ $labels.instance }}."
          description: Check the disk tier's volume for space and errors.
